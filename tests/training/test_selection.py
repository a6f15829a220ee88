"""What `train.keep best` and `train.patience` decide, from made-up scores of a real model."""

import pytest
import torch

import vtssl
from vtssl.settings.sections import Train
from vtssl.training.logger import TimeLeft
from vtssl.training.recall import Scores
from vtssl.training.selection import Selection, verdict


def scores(mean, spread=0.0, images=100):
    by_image = mean + spread * torch.tensor([1.0, -1.0] * (images // 2), dtype=torch.float64)
    return Scores(mean, by_image, {})


def followed(model, by_step, settings=None):
    """At step n the temperature's logarithm is n."""
    selection = Selection(model, settings or Train(keep="best"))
    for step, found in enumerate(by_step):
        model.log_temperature.data.fill_(step)
        selection.note(step, found) if step else selection.begin(found)
    return selection


@pytest.fixture
def model(trained):
    return vtssl.load(trained)


def test_the_best_step_is_kept(model):
    kept = followed(model, [scores(0.2), scores(0.5), scores(0.6), scores(0.4)]).choose(3, lambda: scores(0.3))
    assert (kept["step"], kept["share"], model.log_temperature.item()) == (2, 1, 2)
    assert "step 2. The validation mean recall went from 20.0% to 60.0%" in verdict(kept | {"metric": "mean_recall"})


def test_weights_between_the_start_and_the_end_are_kept_if_they_are_better(model):
    selection = followed(model, [scores(0.2), scores(0.3), scores(0.3)])
    kept = selection.choose(2, lambda: scores(0.9 - abs(model.log_temperature.item() - 1.5)))
    assert (kept["step"], kept["share"], model.log_temperature.item()) == (2, 0.75, 1.5)


@pytest.mark.parametrize(
    ("trained_weights", "step"),
    [(scores(0.52, 0.2), 0), (scores(0.52, 0.02), 1), (scores(0.4), 0), (scores(float("nan")), 0)],
    ids=["a gain within the noise", "the same gain with less noise", "a loss", "no score"],
)
def test_the_start_is_kept_unless_the_gain_is_clear(trained_weights, step, model):
    kept = followed(model, [scores(0.5), trained_weights]).choose(1, lambda: scores(0.1))
    assert kept["step"] == model.log_temperature.item() == step
    assert ("did not clearly beat" in verdict(kept | {"metric": "mean_recall"})) == (step == 0)


def test_two_images_that_agree_prove_nothing(model):
    assert followed(model, [scores(0.5, images=2), scores(1, images=2)]).choose(1, lambda: scores(0))["step"] == 0


def test_chance_seldom_beats_the_start(model):
    torch.manual_seed(0)

    def drawn():
        by_image = (torch.rand(40) < 0.5).double()
        return Scores(by_image.mean().item(), by_image, {})

    fooled = sum(followed(model, [drawn() for _ in range(8)]).choose(7, drawn)["step"] > 0 for _ in range(100))
    assert fooled <= 8


def test_patience_counts_from_the_best_trained_weights(model):
    found, settings = [scores(0.9), scores(0.3), scores(0.4), scores(0.4), scores(0.2)], Train(patience=2)
    assert [followed(model, found[:count], settings).is_out_of_patience for count in (3, 4, 5)] == [False, False, True]


@pytest.mark.parametrize(("storing", "expected"), [(True, 99 * 0.1 + 9 * 5 + 4), (False, 99 * 5.1 + 4)])
def test_the_time_left_counts_each_cached_input_once(storing, expected):
    left = TimeLeft({"image": 100})
    left.validation_seconds = 2
    left.note(5.1, {"image": (10, 5.0)}, {"image": storing})
    assert left.seconds(steps=99, validations=2) == pytest.approx(expected)
