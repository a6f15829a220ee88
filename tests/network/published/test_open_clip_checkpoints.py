"""The files that open_clip's training leaves."""

import argparse
import json

import open_clip
import pytest
import torch
from published import TEXTS, by_its_library, pictures, shaken
from torch.nn import functional as F

import vtssl
from vtssl.network.starting import starting_model
from vtssl.network.towers.open_clip_checkpoints import checkpoint_config
from vtssl.workflows.export import export

TINY = {
    "embed_dim": 4,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8},
    "text_cfg": {"context_length": 8, "layers": 1, "width": 8, "heads": 1},
}
OPTIONS = {
    "force_quick_gelu": True,
    "force_custom_text": True,
    "force_image_size": 32,
    "force_context_length": 12,
    "image_mean": [0.1, 0.2, 0.3],
    "image_std": [0.5],
    "image_interpolation": "bilinear",
    "image_resize_mode": "squash",
}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def train(root, prefix="", siglip=False, **options):
    """Returns a checkpoint, and the logits that open_clip gives with it."""
    (file := root / "logs/try/checkpoints/epoch_1.pt").parent.mkdir(parents=True)
    (root / "Tiny.json").write_text(json.dumps(TINY))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", TINY)
        bias = {"init_logit_bias": -10} if siglip else {}
        network, _, prepare = open_clip.create_model_and_transforms("Tiny", **options, **bias)
        tokens = open_clip.get_tokenizer("Tiny", context_length=options.get("force_context_length"))(TEXTS)
    optimizer = torch.optim.AdamW(shaken(network).parameters()).state_dict()
    torch.save({"epoch": 1, "state_dict": network.state_dict(prefix=prefix), "optimizer": optimizer}, file)
    params = {"model": "Tiny", "pretrained": "", "image_mean": None, "siglip": siglip} | options
    (root / "logs/try/params.txt").write_text("".join(f"{name}: {params[name]}\n" for name in sorted(params)))
    x = F.normalize(network.encode_image(torch.stack(list(map(prepare, pictures())))))
    logits = x @ F.normalize(network.encode_text(tokens)).T * network.logit_scale.exp()
    return file, logits + (network.logit_bias if siglip else 0)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.", "module._orig_mod."])
def test_a_checkpoint_computes_what_open_clip_does(prefix, tmp_path):
    file, expected = train(tmp_path, prefix)
    close(vtssl.load(file).similarity(pictures(), TEXTS, logits=True), expected)


def test_the_options_of_its_training_hold_in_towers_runs_and_exports(scenes, tmp_path):
    file, expected = train(tmp_path, siglip=True, **OPTIONS)
    close((whole := vtssl.load(file)).similarity(pictures(), TEXTS, logits=True), expected)
    halves = starting_model(vtssl.Config.load("coco", {"image.name": file, "text.name": file, "data.image_size": 32}))
    for ours, theirs in zip(halves.eval().towers().values(), whole.towers().values(), strict=True):
        close(ours(ours.other_example()), theirs(theirs.other_example()))
    settings = {"init": file, "data.root": scenes, "train.batch_size": 8, "train.steps": 1, "data.workers": 0}
    run = vtssl.pretrain(vtssl.Config.load("coco", settings | {"out": tmp_path / "run"}))
    file.unlink()
    export(run / "untrained", "original", tmp_path / "out")
    close(by_its_library(tmp_path / "out", pictures(), TEXTS)[2], expected)


def test_a_registered_architecture_has_the_preprocessing_of_the_weights_that_it_started_from(tmp_path, caplog):
    (tmp_path / "params.txt").write_text("model: ViT-B-16-SigLIP\npretrained: webli\n")
    published, _ = checkpoint_config("init", tmp_path / "a.pt")
    assert published["model_cfg"] == open_clip.get_model_config("ViT-B-16-SigLIP")
    assert (published["preprocess_cfg"]["mean"], published["preprocess_cfg"]["resize_mode"]) == ([0.5] * 3, "squash")
    (tmp_path / "params.txt").write_text("model: ViT-B/32\npretrained: openai\n")
    checkpoint_config("init", tmp_path / "a.pt")
    assert "force_quick_gelu" in caplog.text


def test_what_is_missing_or_wrong_is_named(tmp_path):
    file, expected = train(tmp_path)

    def refused(name, message):
        with pytest.raises(vtssl.Error, match=message):
            vtssl.load(name)

    refused(tmp_path / "logs/try", "Name one file in its checkpoints")
    (tmp_path / "logs/try/params.txt").write_text("model: Tiny\nforce_image_size: [32]\n")
    refused(file, "does not fit the architecture.*positional_embedding")
    (tmp_path / "Tiny.json").unlink()
    refused(file, r"open_clip does not know\. Copy Tiny\.json")
    (tmp_path / "logs/try/params.txt").unlink()
    refused(file, r"an open_clip checkpoint, which does not say.*params\.txt")
    (file.parent / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    close(vtssl.load(file).similarity(pictures(), TEXTS, logits=True), expected)
    torch.save(torch.load(file) | {"args": argparse.Namespace()}, file)
    refused(file, "holds more than tensors")
    torch.save({"fc.weight": torch.ones(1)}, file)
    refused(file, "not open_clip's")
    file.write_bytes(file.read_bytes()[:200])
    refused(file, "Copy it again")
