"""The formats that hold both towers, and the older formats with every kind of tower."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from published import ALIGNED, pictures, shaken
from support import edit_json, python, tiny
from text_models import BERT, save_text_model

import vtssl
from vtssl.workflows.export import export

pytestmark = pytest.mark.slow

ROUTER = "sentence-transformers"
TEXTS = ["a red star", "A [SEP] beside 犬, and a green ring near it", "star " * 300, "a", "two discs"]
NO_OPTIONS = {"channels": None, "stem_width": None}
VIT = {"image.name": "vit_tiny_patch16_224", "image.options": NO_OPTIONS | {"depth": 1, "embed_dim": 24}}
JOINED = {"image.pooling": "class_and_mean"}

# Runs the code of each model card in its folder.
WITHOUT_VTSSL = """
import json, os, sys
sys.modules["vtssl"] = None
cards, paths, texts = json.load(sys.stdin)
inputs = {"similarity": [paths, texts], "logits": [paths, texts], "encode_images": [paths], "encode_texts": [texts]}
found = {}
for folder, code in cards.items():
    print(folder, file=sys.stderr)
    os.chdir(folder)
    exec(code, names := {})
    found[folder] = {name: [part.tolist() for part in names[name](*inputs[name])] for name in inputs if name in names}
print(json.dumps(found))
"""


def image(name):
    return {"image.name": name, "image.pretrained": True, "image.options": NO_OPTIONS}


def text(name):
    settings = {"name": name, "pretrained": True, "vocabulary_size": None, "options": dict.fromkeys(BERT)}
    return {f"text.{key}": value for key, value in settings.items()}


@pytest.fixture
def train(scenes, tmp_path):
    def run(name, changes):
        changes = {"train.steps": 2, "train.batch_size": 8, "data.workers": 0} | changes
        if "init" not in changes:
            return vtssl.pretrain(tiny(scenes, tmp_path / name, changes))
        fast = {"train.lr": 0.01, "train.warmup": 0, "data.root": scenes, "out": tmp_path / name}
        return vtssl.pretrain(vtssl.Config.load("coco", fast | changes))

    return run


def save_sentence_model(folder, architecture, modes):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    save_text_model(folder / "plain", architecture)
    backbone = Transformer(str(folder / "plain"), model_kwargs={"dtype": torch.float32})
    modules = [backbone, Pooling(16, modes, include_prompt=False), Dense(16 * len(modes), 12), Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"query": "two dogs: "}, default_prompt_name="query")
    shaken(model).save(str(folder), create_model_card=False)
    return folder


def assert_cards_agree(exports, tmp_path):
    """Exports each (run, format), and compares what its card computes without vtssl with what the run does."""
    paths, cards, runs = [str(tmp_path / f"{number}.png") for number in range(4)], {}, {}
    for picture, path in zip(pictures(), paths, strict=True):
        picture.save(path)
    for run, kind in exports:
        export(run, kind, folder := tmp_path / f"{run.name}-as-{kind}")
        for file in [*folder.rglob("*.json"), folder / "README.md"]:
            assert str(tmp_path.parent) not in file.read_text(), file
        cards[str(folder)] = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
        runs[str(folder)] = run
    done = python("-c", WITHOUT_VTSSL, input=json.dumps([cards, paths, TEXTS]), env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    for folder, functions in json.loads(done.stdout).items():
        model = vtssl.load(runs[folder])
        logits = model.similarity(paths, TEXTS, logits=True)
        if lost := re.search(r"Add (\S+) to the logits", (tmp_path / folder / "README.md").read_text()):
            logits -= float(lost[1])
        expected = {
            "similarity": model.similarity(paths, TEXTS),
            "logits": logits,
            "encode_images": [model.encode_images(paths, projected) for projected in (False, True)],
            "encode_texts": [model.encode_texts(TEXTS, projected) for projected in (False, True)],
        }
        assert functions
        for name, found in functions.items():
            for part, wanted in zip(found, expected[name], strict=True):
                np.testing.assert_allclose(part, wanted, rtol=0, atol=1e-4, err_msg=f"{folder} {name}")


def test_a_run_from_a_published_model_leaves_in_that_form_or_as_a_router(train, aligned, tmp_path):
    runs = {kind: train(kind, {"init": aligned(kind)}) for kind in ALIGNED}
    runs["larger-clip"] = train(
        "larger-clip", {"init": aligned("clip"), "data.image_size": 48, "objective.bound": "sigmoid"}
    )
    runs["larger-siglip"] = train(
        "larger-siglip", {"init": aligned("siglip"), "data.image_size": 48, "objective.bound": "cpc"}
    )
    exports = [(run, "original") for run in runs.values()]
    exports += [(runs[kind], ROUTER) for kind in ("clip", "siglip", "siglip2")]
    assert_cards_agree(exports, tmp_path)


def test_any_two_towers_leave_as_a_router(trained, train, aligned, vision_model, tmp_path):
    sentence = save_sentence_model(tmp_path / "sentence", "bert", ("cls", "mean"))
    for architecture in ("t5", "gpt2", "roberta"):
        save_text_model(tmp_path / architecture, architecture)
    changes = [
        VIT | JOINED | text(sentence) | {"head.kind": "mlp", "head.shared": False},
        image(vision_model("dinov2")) | JOINED | text(tmp_path / "t5") | {"text.pooling": "first"},
        image(vision_model("vit")) | text(aligned("siglip")) | {"head.kind": "identity"},
        image(vision_model("resnet")) | text(tmp_path / "gpt2"),
        image(aligned("clip")) | text(tmp_path / "roberta"),
    ]
    runs = [trained, *(train(f"run{number}", change) for number, change in enumerate(changes))]
    assert_cards_agree([(run, ROUTER) for run in runs], tmp_path)


def test_the_older_formats_are_right_for_crops_prompts_and_poolings(trained, train, aligned, vision_model, tmp_path):
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    bert, t5 = (text(save_sentence_model(tmp_path / kind, kind, modes)) for kind in ("bert", "t5"))
    dino = train("dino", image(vision_model("dinov2")) | JOINED | bert)
    halves = train("halves", image(aligned("open_clip")) | text(aligned("clip")))
    cropping = shutil.copytree(trained, tmp_path / "cropping")
    edit_json(cropping / "model/model.json", lambda about: about["image"].update(crop=0.875))
    exports = [(dino, "onnx"), (dino, "transformers"), (halves, "onnx"), (cropping, "timm"), (cropping, ROUTER)]
    assert_cards_agree([*exports, (train("encoder", t5), "transformers")], tmp_path)
    preprocessing = json.loads((tmp_path / "dino-as-onnx/preprocessing.json").read_text())
    assert {"size": 32, "crop": "centre", "short_side": 37, "prompt": "two dogs: "}.items() <= preprocessing.items()


@pytest.mark.parametrize("kind", ["clip", "open_clip"])
def test_a_bias_that_the_original_has_no_place_for_is_left_out_with_a_warning(kind, train, aligned, command):
    run = train("run", {"init": aligned(kind), "objective.bound": "sigmoid"})
    done = command("export", run, "--format", "original", "--out", "out")
    assert done.code == 0
    assert "learned a bias" in done.err
    assert vtssl.load("out").logit_bias is None


def test_what_a_format_cannot_hold_is_refused_with_one_that_can(trained, train, aligned, command, tmp_path):
    none = {"train.steps": 0}
    stem = train("stem", none | {"image.small_stem": True})
    registers = train("registers", none | VIT | JOINED | {"image.options": VIT["image.options"] | {"reg_tokens": 2}})
    for run, kind, obstacle, remedy in [
        (trained, "original", "through init", f"{ROUTER} or onnx"),
        (stem, ROUTER, "small_stem", "onnx"),
        (registers, ROUTER, "register", "onnx"),
        (registers, "timm", "class_and_mean", "onnx"),
        (aligned("open_clip"), ROUTER, "open_clip", "original or onnx"),
        (aligned("clip"), "timm", "clip_vision_model", f"original or {ROUTER} or onnx"),
        (aligned("clip"), "transformers", "text half of a CLIP", f"original or {ROUTER} or onnx"),
    ]:
        done = command("export", run, "--format", kind, "--out", "new/out")
        assert done.code == 2
        assert re.search(f"cannot hold .*{obstacle}.* Use --format {remedy}\\.", " ".join(done.err.split()))
    assert not (tmp_path / "new").exists()


def test_an_export_that_computes_something_else_is_not_kept(trained, command, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "vtssl.export.routes.linear_layers", lambda head: {"head": torch.nn.Linear(head.in_features, 8)}
    )
    done = command("export", trained, "--format", ROUTER, "--out", "out")
    assert done.code == 2
    assert "would differ" in " ".join(done.err.split())
    assert not list(tmp_path.iterdir())
