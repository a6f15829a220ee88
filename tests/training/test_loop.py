import math

import pytest
import torch
from support import assert_same_weights, column, edit_json, metrics, tiny, weights

import vtssl
from vtssl.network.starting import starting_model
from vtssl.settings.schema import presets
from vtssl.settings.sections import Train
from vtssl.training.optimizer import build_optimizer, learning_rate


def moved(scenes, tmp_path, changes):
    """The names of the tensors that training changes."""
    start, end = (
        weights(vtssl.pretrain(tiny(scenes, tmp_path / str(steps), changes | {"train.steps": steps})))
        for steps in (0, 3)
    )
    return {name: not torch.equal(start[name], end[name]) for name in start if "pooler" not in name}


def test_every_weight_of_both_towers_moves(scenes, tmp_path):
    changed = moved(scenes, tmp_path, {})
    assert [name for name, did in changed.items() if not did and "key.bias" not in name] == []


@pytest.mark.parametrize("frozen", ["image", "text"])
def test_a_frozen_towers_weights_and_statistics_stay(scenes, tmp_path, frozen):
    changed = moved(scenes, tmp_path, {f"{frozen}.frozen": True})
    parts = {name.split(".")[0] for name, did in changed.items() if did}
    assert parts == {"image_tower", "text_tower", "text_map", "head", "log_temperature"} - {f"{frozen}_tower"}


def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(scenes, tmp_path):
    changed = moved(scenes, tmp_path, {"image.frozen_batch_norm": True})
    assert not any(did for name, did in changed.items() if "running_" in name)
    assert changed["image_tower.backbone.bn1.weight"]


def test_the_log_has_each_term_at_each_step_and_a_validation_loss_each_epoch(trained):
    rows = metrics(trained)
    assert column(trained, "step") == list(range(1, 11))
    for row in rows:
        assert row["loss"] == pytest.approx(row["contrastive"] + 0.1 * row["inverse"])
        assert min(row["lr"], row["pairs_per_second"], row["data_seconds"]) > 0
    # 72 images make an epoch of four and a half batches.
    assert [row["step"] for row in rows if "val_loss" in row] == [5, 9, 10]


def test_the_seed_decides_the_run(scenes, trained, tmp_path):
    again, other = (
        vtssl.pretrain(tiny(scenes, tmp_path / str(seed), {"seed": seed, "train.steps": 10})) for seed in (0, 1)
    )
    assert_same_weights(trained, again)
    assert column(trained, "loss") != column(other, "loss")


def test_the_rate_rises_and_then_follows_a_cosine():
    rates = [learning_rate(step, 10, Train(lr=2, warmup=0.2)) for step in range(10)]
    assert rates == pytest.approx([1, 2] + [1 + math.cos(math.pi * step / 8) for step in range(8)])


def test_pretrained_weights_learn_slower_and_norms_and_biases_do_not_decay():
    model = starting_model(tiny(None, "unused"), ["a star"])
    groups = build_optimizer(model, vtssl.Config.load("coco-paper")).param_groups
    found = {name: (group["lr_scale"], group["weight_decay"]) for group in groups for name in group["param_names"]}
    assert found["image_tower.backbone.layer1.0.conv1.weight"] == (0.1, 0.05)
    assert found["image_tower.backbone.bn1.weight"] == (0.1, 0)
    assert found["text_tower.backbone.embeddings.word_embeddings.weight"] == (0.03, 0.05)
    assert found["text_tower.backbone.embeddings.LayerNorm.weight"] == (0.03, 0)
    assert found["head.weight"] == (1, 0.05)
    assert found["text_map.bias"] == found["log_temperature"] == (1, 0)


def test_an_image_with_no_caption_is_left_out_with_a_warning(own_scenes, tmp_path, caplog):
    edit_json(own_scenes / "annotations/captions_train2017.json", lambda c: c.update(annotations=c["annotations"][6:]))
    run = vtssl.pretrain(tiny(own_scenes, tmp_path / "run", {"train.batch_size": 35, "train.steps": 2}))
    assert "2 images" in caplog.text
    assert column(run, "epoch") == [0.5, 1]


def needs_the_hub(name):
    config = vtssl.Config.load(name)
    return any(tower.pretrained for tower in config.towers.values())


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.real_data] * needs_the_hub(name)) for name in presets()]
)
@pytest.mark.slow
def test_every_preset_takes_a_step(scenes, drawings, aligned, tmp_path, name):
    root = drawings if name.startswith("omniglot") else scenes
    small = {"data.image_size": 40, "train.batch_size": 8, "train.steps": 1, "data.workers": 0}
    small |= {"adapt": {"init": aligned("siglip")}, "adapt-small": {"data.image_size": 42}}.get(name, {})
    if name.startswith("distill"):
        small |= {"teacher": aligned("siglip"), "data.image_size": 42 if name == "distill" else 32}
    run = vtssl.pretrain(vtssl.Config.load(name, small | {"data.root": root, "out": tmp_path}))
    assert math.isfinite(metrics(run)[0]["loss"])
    for file in tmp_path.rglob("*.safetensors"):
        file.unlink()  # Gigabytes, which pytest would keep.
