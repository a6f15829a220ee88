"""Extending a run of `train.keep best` never loses the model that it had kept."""

import shutil

import pytest
import torch
from crashing import crash
from photos import adapted, manifest
from support import weights

import vtssl
from vtssl.storage.runs import Run
from vtssl.training.recall import Recall, Scores


@pytest.fixture
def settings(tmp_path):
    data = {
        "data.train": manifest(tmp_path / "a.csv", range(16)),
        "data.val": manifest(tmp_path / "b.csv", range(20, 32)),
    }
    return data | {"train.keep": "best", "train.schedule": "constant", "train.warmup": 0.0, "train.checkpoint_every": 1}


@pytest.fixture
def peaks(monkeypatch):
    """Makes the score high only for the weights whose temperature is among these."""
    peaks = {}

    def score(recall, stopping=bool, is_trained=False):
        value = peaks.get(round(recall.model.log_temperature.item(), 6), 0.1)
        return Scores(value, torch.full((12,), value, dtype=torch.float64), {"mean_recall": value})

    monkeypatch.setattr(Recall, "__call__", score)
    return peaks


def temperature(folder):
    return vtssl.load(folder).log_temperature.detach()


@pytest.fixture(params=[{}, {"image.lora_rank": 2}], ids=["whole blocks", "LoRA"])
def halfway(request, aligned, settings, peaks, tmp_path):
    """A run that has kept the weights halfway from its start to its end."""
    settings |= request.param
    last = adapted(aligned("siglip"), tmp_path / "last", settings | {"train.keep": "last"})
    peaks[round(temperature(last / "untrained").lerp(temperature(last), 0.5).item(), 6)] = 0.9
    run = adapted(aligned("siglip"), tmp_path / "run", settings)
    assert Run(run).read_kept()["share"] == 0.5
    return run


def test_a_kept_mix_outlasts_two_extensions_and_a_crash(halfway, aligned, settings):
    before = weights(halfway)
    crash(vtssl.Config.load(halfway / "config.yaml", {"train.steps": 7}), at=6)
    for steps in (7, 11):
        kept = Run(adapted(aligned("siglip"), halfway, settings | {"train.steps": steps})).read_kept()
        assert (kept["taken"], kept["step"], kept["share"], kept["score"]) == (steps, 3, 0.5, 0.9)
        torch.testing.assert_close(weights(halfway), before, rtol=0, atol=0)


def test_better_weights_still_take_its_place(halfway, aligned, settings, peaks, tmp_path):
    longer = adapted(aligned("siglip"), tmp_path / "last", settings | {"train.keep": "last", "train.steps": 7})
    peaks[round(temperature(longer).item(), 6)] = 0.95
    assert Run(adapted(aligned("siglip"), halfway, settings | {"train.steps": 7})).read_kept()["step"] == 7


def test_a_kept_model_that_no_checkpoint_has_is_copied(halfway, aligned, settings):
    before = temperature(halfway)
    shutil.rmtree(halfway / "checkpoints/step-00000003")
    adapted(aligned("siglip"), halfway, settings | {"train.steps": 7})
    assert temperature(halfway / "model-step-00000003") == before


def test_the_candidates_are_scored_again_on_a_changed_validation_set(aligned, settings, tmp_path):
    run = adapted(aligned("siglip"), tmp_path / "run", settings)
    manifest(settings["data.val"], range(40, 60))
    kept = Run(adapted(aligned("siglip"), run, settings | {"train.steps": 5})).read_kept()
    assert kept["start"] == pytest.approx(vtssl.evaluate(run, report=False)["retrieval"]["start_mean_recall"])
