"""open_clip's less usual architectures."""

import logging
import shutil

import pytest
import torch
from published import TEXTS, by_its_library, pictures, save_open_clip_around
from stand_in_hub import stand_in_hub
from support import save_model
from text_models import ARCHITECTURES, save_text_model

import vtssl
from vtssl.network.towers.hub import pinned
from vtssl.network.towers.open_clip_halves import OpenClipImageTower
from vtssl.network.towers.patch_dropout import PatchDropout
from vtssl.settings.sections import Data, Image
from vtssl.workflows.export import export


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def train(init, scenes, out, changes=None):
    settings = {"init": init, "data.root": scenes, "out": out, "train.batch_size": 8, "data.workers": 0}
    return vtssl.pretrain(vtssl.Config.load("coco", settings | {"train.steps": 1} | (changes or {})))


@pytest.mark.parametrize("architecture", ["roberta", "mt5"])
def test_a_text_half_from_transformers_needs_the_hub_only_to_start(architecture, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "mt5", ARCHITECTURES["t5"])
    save_text_model(tmp_path / "text", architecture)
    with stand_in_hub(tmp_path / "cache") as hub:
        hub.publish("org/text", tmp_path / "text")
        commit = hub.publish("org/model", folder := save_open_clip_around("org/text", tmp_path / "model"))
        run = train("org/model", scenes, tmp_path / "run")
        assert pinned("org/model") == f"org/model@{commit}"
        for file in (tmp_path / "text").glob("tokenizer*"):
            shutil.copy(file, folder)
        expected = by_its_library(folder, pictures(), TEXTS)[2]
    with stand_in_hub(tmp_path / "empty") as hub:
        close(vtssl.load(run / "untrained").similarity(pictures(), TEXTS, logits=True), expected)
        export(run, "original", tmp_path / "out")
        assert not hub.requests
        # A run that lacks the configuration says what it needs, and takes it from there.
        shutil.rmtree(run / "untrained/model/text/text_model")
        with pytest.raises(vtssl.Error, match="needs org/text"):
            vtssl.load(run / "untrained")
        hub.publish("org/text", tmp_path / "text")
        close(vtssl.load(run / "untrained").similarity(pictures(), TEXTS, logits=True), expected)


def test_a_saved_model_is_not_said_to_be_random(aligned, tmp_path, caplog):
    save_model(vtssl.load(aligned("open_clip")), tmp_path)
    caplog.clear()
    vtssl.load(tmp_path)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("kind", ["open_clip", "open_clip_timm", "open_clip_coca"])
def test_a_vision_transformer_drops_patches_and_keeps_its_class_token(kind, aligned):
    tower, seen = vtssl.load(aligned(kind)).image_tower, []
    assert PatchDropout(0.5, 0).attach(tower)
    tower.blocks.modules[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    tower.eval()(tower.other_example())
    tower.train()(tower.other_example())
    assert [tokens.shape[1] for tokens in seen] == [1 + 16, 1 + 8]
    close(seen[1][:, 0], seen[0][:, 0])


@pytest.mark.parametrize("kind", ["open_clip", "open_clip_timm"])
def test_the_class_token_is_joined_with_the_mean_of_the_patches(kind, aligned):
    image = Image(str(aligned(kind)), pooling="class_and_mean")
    tower, seen = OpenClipImageTower.build(vtssl.Config(data=Data(image_size=32), image=image)), []
    last = tower.backbone.trunk.norm if kind == "open_clip_timm" else tower.backbone.transformer.resblocks[-1]
    last.register_forward_hook(lambda *call: seen.append(call[2]))
    features = tower(tower.other_example())
    close(features, torch.cat([seen[0][:, 0], seen[0][:, 1:].mean(dim=1)], dim=1))


def test_a_coca_adapts_and_leaves_with_its_decoder(aligned, scenes, tmp_path):
    changes = {"image.trainable_blocks": 1, "text.trainable_blocks": 1, "train.checkpoint_activations": True}
    export(train(aligned("open_clip_coca"), scenes, tmp_path / "run", changes), "original", tmp_path / "out")
    expected = vtssl.load(tmp_path / "run").similarity(pictures(), TEXTS, logits=True)
    close(by_its_library(tmp_path / "out", pictures(), TEXTS)[2], expected)
