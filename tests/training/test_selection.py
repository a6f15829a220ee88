"""What `train.keep best` and `train.patience` decide, from made-up scores of a real model."""

import pytest
import torch

import vtssl
from vtssl.settings.sections import Train
from vtssl.training.logger import TimeLeft
from vtssl.training.recall import PairFeatures, Scores
from vtssl.training.selection import Selection
from vtssl.training.verdict import verdict


def scores(mean, spread=0.0, images=100):
    by_image = mean + spread * torch.tensor([1.0, -1.0] * (images // 2), dtype=torch.float64)
    return Scores(mean, by_image, {})


def followed(model, by_step, settings=None):
    """At step n the temperature's logarithm is n."""
    selection = Selection(model)
    selection.follow(settings or Train(keep="best"))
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


def test_what_was_kept_gives_way_to_the_start_if_other_images_score_it_lower(model):
    selection = followed(model, [scores(0.2), scores(0.6)])
    assert selection.choose(1)["step"] == 1
    selection.follow(Train(keep="best"), "a larger set")
    selection.rescore(lambda: scores(0.5 - 0.1 * model.log_temperature.item()))
    assert selection.choose(1)["step"] == model.log_temperature.item() == 0


def test_two_images_that_agree_prove_nothing(model):
    assert followed(model, [scores(0.5, images=2), scores(1, images=2)]).choose(1, lambda: scores(0))["step"] == 0


def test_chance_seldom_beats_the_start(model):
    torch.manual_seed(0)

    def drawn():
        by_image = (torch.rand(40) < 0.5).double()
        return Scores(by_image.mean().item(), by_image, {})

    fooled = sum(followed(model, [drawn() for _ in range(8)]).choose(7, drawn)["step"] > 0 for _ in range(100))
    assert fooled <= 8


def test_a_gain_in_two_products_is_noise_however_many_pictures_they_have(model):
    def chosen(groups):
        features = PairFeatures(torch.eye(100), torch.eye(100), torch.arange(100).repeat(2, 1).T, groups, None)
        lost = torch.eye(100) * torch.where(torch.arange(100) < 20, -1, 1)
        before, after = (features.scored(torch.eye(100), texts) for texts in (lost, torch.eye(100)))
        assert (before.score, before.by_group.mean().item(), after.score) == pytest.approx((0.8, 0.8, 1))
        return followed(model, [before, after]).choose(1, lambda: before)["step"]

    assert (chosen(torch.arange(100)), chosen(torch.arange(100) // 10)) == (1, 0)


@pytest.mark.parametrize(
    ("facts", "said", "unsaid"),
    [
        ({}, ["more validation images", "300 images", "vtssl audit MODEL --data.train SOURCE"], "train.lr"),
        ({"best": 0.4}, ["a lower train.lr"], "more validation"),
        ({"groups": 5000, "train_images": 50_000}, ["train.epochs", "vtssl audit"], "more training pairs"),
        ({"start": 0.99, "best": 0.995}, ["almost nothing to gain"], "audit"),
        ({"metric": "loss"}, ["train.lr"], "audit"),
    ],
)
def test_the_advice_on_a_kept_start_fits_the_facts(facts, said, unsaid):
    kept = {"metric": "mean_recall", "step": 0, "start": 0.5, "best": 0.51, "noise": 0.03}
    words = verdict(kept | {"groups": 30, "train_images": 300} | facts)
    assert ([part for part in said if part not in words], unsaid in words) == ([], False)


def test_patience_counts_from_the_best_trained_weights(model):
    found, settings = [scores(0.9), scores(0.3), scores(0.4), scores(0.4), scores(0.2)], Train(patience=2)
    assert [followed(model, found[:count], settings).is_out_of_patience for count in (3, 4, 5)] == [False, False, True]


@pytest.mark.parametrize(("storing", "expected"), [(True, 99 * 0.1 + 9 * 5 + 4), (False, 99 * 5.1 + 4)])
def test_the_time_left_counts_each_cached_input_once(storing, expected):
    left = TimeLeft({"image": 100})
    left.validation_seconds = 2
    left.note(5.1, {"image": (10, 5.0)}, {"image": storing})
    assert left.seconds(steps=99, validations=2) == pytest.approx(expected)
