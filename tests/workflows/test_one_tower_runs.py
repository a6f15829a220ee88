"""Runs of one tower as a user has them: evaluated, exported, and as the start of other runs."""

import contextlib
import math
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import SOUNDS, metrics, one_tower, tiny, weights

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError


def tower_of(run, side):
    return getattr(vtssl.load(run), f"{side}_tower").state_dict()


@pytest.mark.slow
def test_the_whole_way_from_unpaired_data_to_a_classifier(command, scenes, tmp_path):
    text = vtssl.pretrain(one_tower("mlm", scenes, tmp_path / "text"))
    image = vtssl.pretrain(one_tower("rotation", scenes / "train2017", tmp_path / "image"))
    both = ("pretrain", "--data.root", scenes, "--data.image_size", 32, "--train.batch_size", 16, "--data.workers", 0)
    start = (*both, "--image.name", image, "--text.name", text)
    assert command(*start, "--train.steps", 0, "--out", "start").code == 0
    for side, run in (("image", image), ("text", text)):
        torch.testing.assert_close(tower_of("start", side), tower_of(run, side), rtol=0, atol=0)
    assert command(*start, "--train.steps", 4, "--out", "aligned").code == 0
    # A run holds all that it needs.
    shutil.rmtree(text)
    shutil.rmtree(image)
    assert (
        command(*both, "--config", "finetune", "--image.name", "aligned", "--train.steps", 6, "--out", "tuned").code
        == 0
    )
    first = "image_tower.backbone.conv1.0.weight"
    assert 0 < (weights("tuned")[first] - weights("aligned")[first]).abs().max() < 0.001

    results = vtssl.evaluate("tuned")
    of_the_fit = {"penalty", "train_images", "unreadable_train_images", "shots"}
    assert {
        key for key in results["linear"].keys() ^ results["finetuned"].keys() if not key.endswith(("_low", "_high"))
    } == of_the_fit
    assert results["finetuned"]["baseline_micro_roc_auc"] == results["linear"]["baseline_micro_roc_auc"]
    model, val = vtssl.load("tuned"), Splits(vtssl.Config.load("demo", {"data.root": scenes}).data, labels=True).val
    predicted = model.classify(model.encode_images(str(val.image(row)) for row in range(len(val)))) > 0.5
    assert results["finetuned"]["hamming_loss"] == pytest.approx(
        (predicted.numpy() != val.label_matrix(model.classes)).mean()
    )
    assert "of the fine-tuned model" in (tmp_path / "tuned/report.html").read_text()


@pytest.mark.slow
def test_a_fine_tuned_text_tower_classifies_here_and_once_exported(command, masked_run, labelled_texts, tmp_path):
    flags = ("--text.name", masked_run, "--data.train", labelled_texts, "--train.lr", 0.02, "--text.lr_scale", 0.3)
    assert command("pretrain", "--config", "finetune-text", *flags, "--train.epochs", 30, "--out", "run").code == 0
    results, model = vtssl.evaluate("run"), vtssl.load("run")
    assert (results["finetuned"]["top1"], results["linear"]["top1"], results["linear"]["texts"]) == (1, 1, 20)
    texts = [f"first a {animal} enters barn 7" for animal in model.classes]
    probabilities = model.classify(model.encode_texts(texts))
    assert probabilities.argmax(dim=1).tolist() == [0, 1, 2, 3]
    for kind in ("transformers", "onnx"):
        assert command("export", "run", "--format", kind, "--out", kind).code == 0
        with contextlib.chdir(kind):
            exec(
                re.search(r"```python\n(.*?)```", (tmp_path / kind / "README.md").read_text(), re.DOTALL)[1], card := {}
            )
            features, layer = torch.as_tensor(card["encode_texts"](texts)[0]), load_file("classifier.safetensors")
        torch.testing.assert_close(
            (features @ layer["weight"].T + layer["bias"]).softmax(1), probabilities, atol=1e-4, rtol=0
        )
    assert "no image tower" in command("export", "run", "--format", "timm", "--out", "timm").err


def test_fine_tuning_takes_the_probes_share_of_labels_and_notices_new_ones(labelled_texts, tmp_path):
    source = shutil.copy(labelled_texts, tmp_path / "a.csv")
    config = one_tower("finetune-text", source, tmp_path / "run", {"probe.label_share": 0.25})
    run = vtssl.pretrain(config)
    assert 4 * 16 / metrics(run)[-1]["epoch"] == pytest.approx(vtssl.linear_eval(run)["train_texts"], abs=0.01)
    source.write_text(source.read_text().replace(",owl", ",bird"))
    with pytest.raises(InputError, match="labels have changed"):
        vtssl.pretrain(config)


def test_the_text_tower_of_an_aligned_run_is_probed(own_run, labelled_texts):
    results = vtssl.evaluate(own_run, {"probe.tower": "text", "data.train": labelled_texts})
    assert results.keys() == {"linear", "neighbours", "few_labels"}
    assert (results["linear"]["train_texts"], results["linear"]["classes"]) == (180, 4)


def test_a_language_run_goes_on_with_its_head(masked_run, corpus, tmp_path):
    again = {"text.name": masked_run, "data.train": corpus, "train.steps": 0, "objective.mask_share": 0.3}
    run = vtssl.pretrain(vtssl.Config.load("mlm-small", again | {"out": tmp_path / "again"}))
    before = vtssl.evaluate(shutil.copytree(masked_run, tmp_path / "before"), report=False)["pretext"]
    own = {key: value for key, value in before.items() if not key.startswith(("start_", "change_"))}
    assert vtssl.evaluate(run, report=False)["pretext"] == own | {"step": 0}
    assert before["perplexity_high"] < before["baseline_perplexity"] / 2


def test_a_run_without_the_tower_is_refused(masked_run, scenes, tmp_path):
    with pytest.raises(InputError, match="a run that has no image tower"):
        vtssl.pretrain(tiny(scenes, tmp_path, {"image.name": masked_run}))


def test_perplexity_and_its_baseline_are_those_of_the_held_out_tokens(corpus, tmp_path):
    config = one_tower("causal-lm", corpus, tmp_path, {"train.steps": 30})
    result = vtssl.evaluate(vtssl.pretrain(config))["pretext"]
    model, splits = vtssl.load(tmp_path), Splits(config.data, config.task.needs)
    tower, nats = model.text_tower, []
    counts = Counter(token for text in splits.train.captions for token in tower.tokenizer.inner(text)["input_ids"][1:])
    for text in splits.val.captions:
        ids = model.tokenize([text])["input_ids"]
        logits = tower.backbone(ids).last_hidden_state[0] @ tower.backbone.wte.weight.T
        for row, token in zip(logits.log_softmax(1), ids[0, 1:].tolist(), strict=False):
            nats.append((-row[token].item(), -math.log((counts[token] + 1) / (counts.total() + logits.shape[1]))))
    assert result["targets"] == len(nats)
    assert [result["perplexity"], result["baseline_perplexity"]] == pytest.approx(
        np.exp(np.mean(nats, axis=0)), rel=1e-4
    )
    assert result["perplexity_low"] < result["perplexity"] < result["perplexity_high"] < result["baseline_perplexity"]


def test_rotation_is_scored_on_every_turn_of_every_readable_image(own_scenes, tmp_path):
    min((own_scenes / "val2017").iterdir()).write_text("broken")
    results = vtssl.evaluate(vtssl.pretrain(one_tower("rotation", own_scenes, tmp_path / "run")))
    assert results.keys() == {"pretext", "linear", "neighbours", "few_labels"}
    counts = [results["pretext"][key] for key in ("images", "unreadable_images", "targets", "baseline_top1")]
    assert counts == [23, 1, 92, 0.25]


@pytest.mark.slow
def test_sentence_order_is_learned(corpus, tmp_path):
    changes = {"data.pairs": "sentence_order", "train.steps": 600, "train.lr": 0.005, "train.validate_every": 99}
    result = vtssl.evaluate(vtssl.pretrain(one_tower("mlm", corpus, tmp_path, changes)))["pretext"]
    assert result["sentences_top1"] > 0.85
    assert result["baseline_sentences_top1"] == 0.5


def test_blanks_are_scored_by_group(command, masked_run, tmp_path):
    rows = ["at last it ___,sleeps,Facts", "[MASK] last it sleeps,by | at,facts", "at last it ___,moos,<b>wrong</b>"]
    (tmp_path / "blanks.csv").write_text("Sentence,Answer,Group\n" + "\n".join(rows))
    run = shutil.copytree(masked_run, tmp_path / "run")
    blanks = vtssl.evaluate(run, {"probe.blanks": "blanks.csv"})["blanks"]
    assert [blanks[key] for key in ("top1", "top1/facts", "top1/<b>wrong</b>", "texts/facts")] == [2 / 3, 1, 0, 2]
    assert [row["guess"] for row in blanks["filled"]] == ["sleeps", "at", "sleeps"]
    assert "<b>wrong" not in (page := (run / "report.html").read_text())
    assert "Blanks that the model missed" in page
    assert "Top-1 accuracy of facts (2)" in command("evaluate", run, "--probe.blanks", "blanks.csv").out


@pytest.mark.slow
def test_a_causal_model_fills_a_blank_from_what_precedes_it(corpus, tmp_path):
    run = vtssl.pretrain(one_tower("causal-lm", corpus, tmp_path / "run", {"train.steps": 300, "data.val_share": 0}))
    file = tmp_path / "blanks.tsv"
    file.write_text("sentence\tanswer\n" + "".join(f"then the {a} ___ xyz\t{sound}\n" for a, sound in SOUNDS.items()))
    blanks = vtssl.evaluate(run, {"probe.blanks": file})["blanks"]
    assert (blanks["top1"], blanks["baseline_top1"]) == (1, 0.25)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a ___,b", "no header"),
        ("sentence,answer\n", "no sentence"),
        ("sentence,answer\na dog,b", "row 2: the sentence has 0 blanks"),
        ("sentence,answer\na ___, dog,b", "row 2 has 3 cells"),
        ("sentence,answer\na ___", "row 2 has no answer"),
        (f"sentence,answer\n{'dog ' * 200}___,b", "beyond the 128 tokens"),
    ],
)
def test_a_bad_file_of_blanks_is_explained(content, message, masked_run, tmp_path):
    (tmp_path / "blanks.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        vtssl.evaluate(shutil.copytree(masked_run, tmp_path / "run"), {"probe.blanks": tmp_path / "blanks.csv"})


def test_embed_takes_what_the_run_has_a_tower_for(command, masked_run, corpus, scenes):
    assert command("embed", masked_run, "--texts", corpus, "--out", "texts.npz").code == 0
    assert np.load("texts.npz")["features"].shape == (600, 16)
    assert "no image tower" in command("embed", masked_run, "--images", scenes, "--out", "images.npz").err


def test_an_exported_language_model_keeps_its_head(command, masked_run):
    assert command("export", masked_run, "--format", "transformers", "--out", "out").code == 0
    network, model = transformers.AutoModelForMaskedLM.from_pretrained("out"), vtssl.load(masked_run)
    tokens = model.tokenize(["at last it sleeps"])
    expected = model.task.head(model.text_tower.states(tokens)[0])[0]
    torch.testing.assert_close(network(**tokens).logits[0], expected, atol=1e-4, rtol=0)


def test_each_evaluation_needs_only_its_own_data(corpus, labelled_texts, tmp_path):
    source = shutil.copy(corpus, tmp_path / "a.txt")
    run = vtssl.pretrain(one_tower("mlm", source, tmp_path / "run", {"data.pairs": "next_sentence"}))
    source.unlink()
    assert vtssl.evaluate(run, {"probe.words": "dog"}).keys() == {"lean"}
    assert vtssl.evaluate(run, {"data.train": labelled_texts}).keys() == {"linear", "neighbours", "few_labels"}
    assert (run / "eval/lean.json").exists()
