import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.neighbors import KNeighborsClassifier

import vtssl
from vtssl.data.sampling.samplers import labelled_share
from vtssl.data.sources.splits import Splits
from vtssl.evaluation import bootstrap
from vtssl.evaluation.context import Labelled
from vtssl.evaluation.gallery import RetrievalSet, retrieval_ranks
from vtssl.evaluation.neighbours import score_neighbours
from vtssl.evaluation.retrieval import score_retrieval
from vtssl.evaluation.zero_shot import score_zero_shot
from vtssl.settings.sections import Data


@given(seed=st.integers(0, 1000))
def test_ranking_statistics_equal_scikit_learns_on_the_drawn_images(seed):
    rng = np.random.default_rng(seed)
    labels, logits, drawn = rng.random((20, 4)) < 0.3, rng.integers(5, size=(20, 4)) / 2, rng.integers(20, size=20)
    counts, truth, scores = np.bincount(drawn, minlength=20), labels[drawn], logits[drawn]
    assert bootstrap.micro_roc_auc(labels, logits)(counts) == pytest.approx(
        metrics.roc_auc_score(truth.ravel(), scores.ravel())
    )
    present = truth.any(axis=0)
    expected = metrics.average_precision_score(truth[:, present], scores[:, present])
    assert bootstrap.mean_average_precision(labels, logits)(counts) == pytest.approx(expected)


def test_the_interval_of_a_share_is_the_binomial_one_and_an_images_captions_count_once():
    right = np.arange(400) % 2 == 0
    statistics = {
        "images": bootstrap.mean(right),
        "captions": bootstrap.mean(right.repeat(5), np.arange(400).repeat(5)),
    }
    ends = [value for key, value in bootstrap.intervals(statistics, 400).items() if not key.endswith("resamples")]
    assert ends == pytest.approx([0.451, 0.549] * 2, abs=0.008)


def test_a_group_is_drawn_whole_and_without_groups_the_draws_are_numpys():
    right, rng = np.arange(400) % 2 == 0, np.random.default_rng(0)
    plain = [right[rng.integers(400, size=400)].mean() for _ in range(bootstrap.RESAMPLES)]
    for values, groups in [(right, 400), (right, np.arange(400) * 3), (np.tile(right, 5), np.tile(np.arange(400), 5))]:
        assert bootstrap.intervals({"x": bootstrap.mean(values)}, groups)["x_resamples"] == pytest.approx(plain)


def test_results_of_one_group_have_no_paired_interval():
    result = bootstrap.with_intervals({"x": bootstrap.mean(np.arange(40) < 9)}, 40)
    assert bootstrap.difference(result, result, "x") == (0, 0, 0)
    assert bootstrap.difference(*[result | {"groups": 1}] * 2, "x") == (0, None, None)


def test_neighbours_equal_scikit_learns_by_cosine():
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=200)
    z = torch.tensor((np.eye(3)[classes] + rng.normal(size=(200, 3))) * rng.uniform(0.1, 9, (200, 1)))
    train, val = (Labelled(z[rows], np.eye(3, dtype=bool)[classes[rows]]) for rows in (slice(120), slice(120, None)))
    expected = KNeighborsClassifier(1, metric="cosine").fit(z[:120], classes[:120]).score(z[120:], classes[120:])
    assert score_neighbours(train, val)["top1"] == pytest.approx(expected)


def test_zero_shot_on_a_case_worked_by_hand():
    images = Labelled(torch.tensor([[1, 0.1], [1, 0.5], [0.2, 1]]), np.array([[1, 0], [0, 1], [1, 1]], dtype=bool))
    found = score_zero_shot(images, torch.eye(2), exclusive=False)
    # The second image is wrong. Class 0 ranks its images first and third, class 1 first and second.
    assert (found["top1"], found["mean_average_precision"]) == pytest.approx((2 / 3, ((1 + 2 / 3) / 2 + 1) / 2))


def test_zero_shot_asks_the_text_tower_for_each_class_by_its_prompt(own_run, scenes):
    model, val = vtssl.load(own_run), Splits(Data(root=str(scenes)), labels=True).val
    images = model.encode_images([image for image, _, _ in val], projected=True)
    scores = images @ model.encode_texts([f"a red {name}" for name in val.classes], projected=True).T
    expected = metrics.average_precision_score(val.label_matrix(val.classes), scores)
    found = vtssl.evaluate(own_run, {"probe.prompt": "a red {}"}, report=False)["zero_shot"]
    assert found["mean_average_precision"] == pytest.approx(expected)


def test_chance_in_retrieval_on_a_case_worked_by_hand():
    pairs, images, texts = torch.tensor([[row // 2, row] for row in range(12)]), torch.eye(6), torch.rand(12, 6)
    found = score_retrieval(
        RetrievalSet([*range(6)], images, [*"abcdefghijkl"], texts, pairs, retrieval_ranks(images, texts, pairs))
    )
    chance = [found[f"baseline_{key}"] for key in ("text_to_image_r5", "text_to_image_r10", "image_to_text_r5")]
    assert chance == pytest.approx([5 / 6, 1, 1 - 7 * 6 / (12 * 11)])


def test_a_share_of_the_labels_is_even_keeps_every_class_and_holds_a_smaller_one(own_run):
    labels = np.eye(3, dtype=bool).repeat([500, 300, 4], axis=0)
    tenth, hundredth = (labelled_share(labels, share, seed=0) for share in (0.1, 0.01))
    assert (labels[tenth].sum(axis=0).tolist(), labels[hundredth].sum(axis=0).tolist()) == ([50, 30, 1], [5, 3, 1])
    assert tenth[hundredth].all()
    assert vtssl.linear_eval(own_run, {"probe.label_share": 0.5})["train_images"] == pytest.approx(36, abs=4)
