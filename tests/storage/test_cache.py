"""Frozen towers run once."""

import shutil
from functools import partial

import pytest
import torch
from PIL import Image
from support import column, metrics, one_tower, tiny, weights

import vtssl
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import TimmTower
from vtssl.training.job import Job
from vtssl.training.pipeline import BatchPipeline

FROZEN = {"image.frozen": True, "text.frozen": True, "augment.flip": False, "train.steps": 18}
IMAGES = 72 + 24


@pytest.fixture
def encoded():
    """Gives the rows that passed through the image and the text tower since it was last called."""
    rows = {TimmTower: 0, TextTower: 0}

    def count(module, inputs, output):
        if type(module) in rows and not (len(output) == 2 and is_example(module, inputs[0])):
            rows[type(module)] += len(output)

    def is_example(tower, given):
        return torch.equal(*(x["input_ids"] if isinstance(x, dict) else x for x in (given, tower.example())))

    def since():
        counts = tuple(rows.values())
        rows.update(dict.fromkeys(rows, 0))
        return counts

    with torch.nn.modules.module.register_module_forward_hook(count):
        yield since


def test_each_input_is_encoded_once_and_the_run_is_the_same(scenes, tmp_path, encoded, monkeypatch):
    cached = vtssl.pretrain(tiny(scenes, tmp_path / "cached", FROZEN))
    images, texts = encoded()
    assert images == IMAGES
    assert texts <= 3 * IMAGES
    monkeypatch.setattr(Job, "frozen_parts", lambda *_: {})
    plain = vtssl.pretrain(tiny(scenes, tmp_path / "plain", FROZEN))
    assert min(encoded()) > 18 * 16
    for name in ("loss", "gradient_norm"):
        assert column(cached, name) == pytest.approx(column(plain, name), abs=1e-4)
    torch.testing.assert_close(weights(cached), weights(plain), rtol=0, atol=1e-4)


def test_cached_rows_leave_a_worker_in_shared_memory(scenes, tmp_path, monkeypatch):
    arrived, finished = [], BatchPipeline._finished
    monkeypatch.setattr(BatchPipeline, "_finished", lambda self, side: arrived.append(side) or finished(self, side))
    vtssl.pretrain(tiny(scenes, tmp_path, FROZEN | {"data.workers": 1, "data.val_share": 0}))
    assert arrived[0].stacked is None
    for side in arrived[-2:]:
        assert side.stacked.is_shared()
        assert all(entry.features is None for entry in side.entries)


def test_augmented_images_are_not_cached(scenes, tmp_path, encoded):
    vtssl.pretrain(tiny(scenes, tmp_path, FROZEN | {"augment.flip": True}))
    assert encoded()[0] == 18 * 16 + 24


@pytest.mark.slow
def test_other_weights_preprocessing_or_data_never_meet_stale_features(own_scenes, tmp_path, encoded):
    def run(name, changes=None):
        shared = {"data.cache": tmp_path / "cache", "text.vocabulary_size": 300}
        vtssl.pretrain(tiny(own_scenes, tmp_path / name, FROZEN | shared | (changes or {})))
        return encoded()

    first = run("first")
    assert run("again") == (0, 0)
    assert run("seed", {"seed": 1})[0] == IMAGES
    assert run("size", {"data.image_size": 24}) == (IMAGES, 0)
    assert run("pooling", {"text.pooling": "first"}) == (0, first[1])
    assert run("precision", {"train.precision": "bf16"}) == first
    Image.new("RGB", (48, 48), "red").save(min((own_scenes / "train2017").iterdir()))
    assert run("image") == (1, 0)


def test_a_damaged_cache_only_costs_time(scenes, tmp_path, encoded):
    settings = FROZEN | {"data.cache": tmp_path / "cache"}
    first = vtssl.pretrain(tiny(scenes, tmp_path / "first", settings))
    for file in (tmp_path / "cache").glob("*/*"):
        file.write_bytes(b"not a store" * 100)
    first_time = encoded()
    second = vtssl.pretrain(tiny(scenes, tmp_path / "second", settings))
    assert encoded() == first_time
    assert column(second, "loss") == pytest.approx(column(first, "loss"), abs=1e-4)


def test_a_full_cache_says_so_once_and_the_run_is_the_same(scenes, tmp_path, caplog):
    roomy = vtssl.pretrain(tiny(scenes, tmp_path / "roomy", FROZEN))
    full = vtssl.pretrain(tiny(scenes, tmp_path / "full", FROZEN | {"data.cache_gigabytes": 1e-6}))
    assert caplog.text.count("Raise data.cache_gigabytes") == 2  # Once for each tower.
    assert max(file.stat().st_size for file in full.glob("cache/*/embeddings.f32")) <= 1000
    assert column(full, "loss") == pytest.approx(column(roomy, "loss"), abs=1e-4)


@pytest.mark.parametrize("preset", ["demo", "finetune", "adapt"])
def test_a_cached_epoch_opens_no_image_file(preset, own_scenes, aligned, tmp_path):
    def remove_images(row):
        if row["step"] == 5:  # The first epoch and its validation are over.
            for image in own_scenes.rglob("*.jpg"):
                image.unlink()

    changes = {"train.steps": 15, "train.batch_size": 16, "data.workers": 0, "data.max_bad_share": 0}
    if preset == "adapt":  # It caches the trunks, where the others cache whole towers.
        changes |= {"init": aligned("siglip"), "image.trainable_blocks": 1, "text.trainable_blocks": 1}
        config = vtssl.Config.load(preset, changes | {"data.train": own_scenes, "out": tmp_path / "run"})
    else:
        make = tiny if preset == "demo" else partial(one_tower, preset)
        config = make(own_scenes, tmp_path / "run", FROZEN | changes | {"augment.min_crop": 1})
    last = metrics(vtssl.pretrain(config, callbacks=[remove_images]))[-1]
    assert (last["step"], last["val_loss"] > 0, last.get("val_mean_recall", 1) > 0) == (15, True, True)
    assert not any(own_scenes.rglob("*.jpg"))


def test_a_cache_of_no_size_writes_nothing(scenes, tmp_path):
    run = vtssl.pretrain(tiny(scenes, tmp_path, FROZEN | {"data.cache_gigabytes": 0, "train.steps": 2}))
    vtssl.linear_eval(run)
    assert not (run / "cache").exists()


def test_evaluations_share_one_extraction(own_run, encoded):
    shutil.rmtree(own_run / "cache", ignore_errors=True)
    first = vtssl.linear_eval(own_run)
    assert encoded()[0] == 2 * IMAGES  # By the trained tower and by the starting one.
    assert vtssl.evaluate(own_run, report=False)["linear"] == first
    assert encoded()[0] == 0


@pytest.mark.parametrize(("preset", "side"), [("finetune", 0), ("finetune-text", 1)])
def test_a_frozen_tower_is_cached_under_a_classifier_too(preset, side, scenes, tmp_path, encoded, monkeypatch):
    changes = FROZEN | {"augment.min_crop": 1}
    cached = vtssl.pretrain(one_tower(preset, scenes, tmp_path / "cached", changes))
    assert encoded()[side] == IMAGES
    monkeypatch.setattr(Job, "frozen_parts", lambda *_: {})
    plain = vtssl.pretrain(one_tower(preset, scenes, tmp_path / "plain", changes))
    assert encoded()[side] > 18 * 16
    torch.testing.assert_close(weights(cached), weights(plain), rtol=0, atol=1e-5)
