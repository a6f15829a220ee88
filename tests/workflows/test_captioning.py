import json
import re
import sys

import numpy as np
import pytest
import transformers
from crashing import TEN, crash
from PIL import Image
from stepping import DECODER
from support import assert_same_weights, column, metrics, python, tiny

import vtssl
from vtssl.evaluation.captions import score_captions
from vtssl.network.towers.tokenizer import learn_tokenizer

COLOURS = ["red", "green", "blue", "yellow"]
SHORT = DECODER | {"text.max_length": 10}
LEARNING = SHORT | {"train.steps": 60, "train.lr": 0.01, "train.validate_every": 99, "decoder.options.n_embd": 32}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Noisy images of one colour each, whose captions name it."""
    folder, rng, rows = tmp_path_factory.mktemp("colours"), np.random.default_rng(0), ["image,caption,label"]
    for number in range(64):
        colour = COLOURS[number % 4]
        pixels = np.array(Image.new("RGB", (32, 32), colour)) * 0.8 + rng.uniform(0, 50, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{colour}-{number}.png")
        rows.append(f"{colour}-{number}.png,<b> it is all {colour} here,{colour}")
    (folder / "pairs.csv").write_text("\n".join(rows))
    return folder


def config(colours, out, changes=None):
    return tiny(None, out, {"data.train": colours / "pairs.csv", "data.val_share": 0.25} | SHORT | (changes or {}))


@pytest.fixture(scope="module")
def captioner(colours, tmp_path_factory):
    return vtssl.pretrain(config(colours, tmp_path_factory.mktemp("captioner"), LEARNING))


def are_right(results):
    return [
        row["caption"] == f"<b> it is all {re.search('([a-z]+)-[0-9]+.png', row['image'])[1]} here" for row in results
    ]


def test_the_command_and_the_method_write_each_images_caption(captioner, colours, command):
    listed = json.loads(command("caption", captioner, "--images", colours, "--json").out)
    assert are_right(listed) == [True] * 64
    assert vtssl.load(captioner).caption(colours) == listed
    assert command("caption", captioner, "--images", colours / "red-0.png").out.endswith("  <b> it is all red here\n")
    image = Image.open(colours / "blue-2.png")
    assert vtssl.load(captioner).caption([image]) == [{"image": image, "caption": "<b> it is all blue here"}]


def test_an_unreadable_image_is_named_and_left_out(captioner, colours, tmp_path, caplog):
    (broken := tmp_path / "broken.png").write_text("no image")
    assert are_right(vtssl.load(captioner).caption([broken, colours / "red-0.png"])) == [True]
    assert "broken.png" in caplog.text
    with pytest.raises(vtssl.Error, match="can be read"):
        vtssl.load(captioner).caption([broken])


def test_a_run_without_a_decoder_says_how_to_get_one(trained, colours, command):
    assert "--config coco-captioning" in command("caption", trained, "--images", colours).err
    assert "no caption decoder" in command("export", trained, "--format", "captioner", "--out", "out").err
    assert "--objective.forward 1" in command("pretrain", "--decoder.name", "distilbert/distilgpt2").err


def test_evaluation_scores_the_captions_and_the_report_shows_them_as_text(captioner):
    result = vtssl.evaluate(captioner)["captions"]
    assert are_right(result["generated"]) == [True] * result["images"]
    assert (result["cider"], result["bleu_4"], result["nearest_cider"]) == pytest.approx((10, 1, 10))
    assert result["baseline_cider"] < 5
    page = (captioner / "report.html").read_text()
    assert page.count("&lt;b&gt; it is all") >= 2 * result["images"]
    assert "<b> it is" not in page


def test_without_the_library_the_other_evaluations_go_on(captioner, monkeypatch, caplog, tmp_path):
    monkeypatch.setitem(sys.modules, "pycocoevalcap.bleu.bleu", None)
    results = vtssl.evaluate(captioner, out=tmp_path)
    assert ("captions" in results, "retrieval" in results, "vtssl[captioning]" in caplog.text) == (False, True, True)


def test_scores_ignore_case_and_punctuation_and_match_a_worked_example():
    references = [["a b c d e"], ["v w x y z"]]
    ciders, bleu = score_captions(["A b, c d e .", "v w x y q"], references)
    # Every n-gram is in one image or none, so all have one weight, and a cosine is the share that match.
    assert ciders == pytest.approx([10, 10 * np.mean([4 / 5, 3 / 4, 2 / 3, 1 / 2])])
    assert bleu == pytest.approx((9 / 10 * 7 / 8 * 5 / 6 * 3 / 4) ** 0.25)


@pytest.mark.parametrize("changes", [{}, {"decoder.input": "grid", "data.captions_per_image": 2, "data.workers": 1}])
def test_a_resumed_run_ends_as_the_unbroken_one(colours, tmp_path, changes):
    crash(config(colours, tmp_path / "run", TEN | changes), at=8)
    assert_same_weights(*(vtssl.pretrain(config(colours, tmp_path / name, TEN | changes)) for name in ("run", "whole")))


@pytest.mark.parametrize("input", ["features", "grid"])
def test_cached_frozen_towers_give_the_losses_of_uncached_ones(colours, tmp_path, input):
    frozen = {"image.frozen": True, "text.frozen": True, "augment.flip": False, "decoder.input": input}
    runs = [vtssl.pretrain(config(colours, tmp_path / str(n), frozen | {"data.cache_gigabytes": n})) for n in (0, 1)]
    assert column(runs[0], "forward") == pytest.approx(column(runs[1], "forward"), abs=1e-5)


def test_validation_keeps_a_decoder_that_has_learned_whatever_the_recall(colours, tmp_path):
    alone = {"objective.contrastive": 0, "image.frozen": True, "train.keep": "best", "train.steps": 9}
    run = vtssl.pretrain(config(colours, tmp_path, alone))
    kept = json.loads((run / "model/kept.json").read_text())
    assert (kept["metric"], kept["step"], "val_mean_recall" in metrics(run)[-1]) == ("loss", 9, True)


def test_init_brings_the_decoder_along(captioner, colours, tmp_path):
    changes = {"init": captioner, "data.train": colours / "pairs.csv", "train.steps": 0, "out": tmp_path}
    assert all(are_right(vtssl.load(vtssl.pretrain(vtssl.Config.load("coco-captioning", changes))).caption(colours)))


def test_a_pretrained_decoder_keeps_its_weights_and_trains_at_its_own_rate(colours, tmp_path):
    tokenizer = learn_tokenizer(["it is all red here"] * 2, 300)
    ends = {"bos_token_id": tokenizer.sep_token_id, "eos_token_id": tokenizer.sep_token_id}
    published = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=8, n_layer=1, n_head=2, **ends)
    )
    published.save_pretrained(tmp_path / "gpt2")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    run = vtssl.pretrain(config(colours, tmp_path / "run", {"decoder.name": tmp_path / "gpt2", "decoder.lr_scale": 0}))
    before, after = (vtssl.load(folder).caption_decoder.network.state_dict() for folder in (run / "untrained", run))
    assert all(after[name].equal(weight) for name, weight in published.state_dict().items())
    assert not after[name := "transformer.h.0.crossattention.c_proj.weight"].equal(before[name])
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    with pytest.raises(vtssl.Error, match="must be a GPT-2"):
        vtssl.pretrain(config(colours, tmp_path / "other", {"decoder.name": tmp_path / "bert"}))


WITHOUT_VTSSL = """
import json, os, re, sys
sys.modules["vtssl"] = None
folders, paths = json.load(sys.stdin)
found = []
for folder in folders:
    os.chdir(folder)
    exec(re.search("```python\\n(.*?)```", open("README.md").read(), re.DOTALL)[1], names := {})
    found.append(names["caption"](paths))
print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_process_without_vtssl_writes_the_same_captions_from_an_export(
    captioner, colours, vision_model, command, tmp_path
):
    vit = {
        "image.name": vision_model("dinov2"),
        "image.pretrained": True,
        "image.options": dict.fromkeys(["channels", "stem_width"]),
    }
    others = [{"decoder.input": "grid", "data.image_size": 64}, vit, vit | {"image.pooling": "class_and_mean"}]
    others.append(vit | {"decoder.input": "grid", "image.lora_rank": 2})
    # Large random weights, whose captions change with any change of the image.
    sensitive = {"decoder.options.initializer_range": 1.0, "decoder.options.n_embd": 32}
    runs = [
        captioner,
        *(vtssl.pretrain(config(colours, tmp_path / str(n), sensitive | own)) for n, own in enumerate(others)),
    ]
    folders, paths = [str(tmp_path / f"out{n}") for n in range(len(runs))], list(map(str, colours.glob("*-[0-7].png")))
    for run, folder in zip(runs, folders, strict=True):
        assert command("export", run, "--format", "captioner", "--out", folder).code == 0
    done = python("-c", WITHOUT_VTSSL, input=json.dumps([folders, paths]), env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    expected = [[row["caption"] for row in vtssl.load(run).caption(paths)] for run in runs]
    assert json.loads(done.stdout) == expected
    assert all(len(set(captions)) > 1 for captions in expected)
    assert "--format captioner holds it" in command("export", captioner, "--format", "timm", "--out", "tower").err
