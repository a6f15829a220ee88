"""On embeddings whose structure is known: both sides are views of a few hidden numbers."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from vtssl.auditing import spaces
from vtssl.auditing.labels import judge_labels
from vtssl.auditing.outliers import outliers
from vtssl.auditing.pairs import judge_pairs
from vtssl.auditing.samples import unit
from vtssl.auditing.spaces import Pairs


def views(count, captions=1, aligned=True, noise=0.5, width=48):
    rng = np.random.default_rng(0)
    hidden, (first, second) = rng.normal(size=(count, 16)), rng.normal(size=(2, 16, width)) / 4
    image_of = np.arange(count).repeat(captions)
    sides = (hidden @ first, hidden[image_of] @ (first if aligned else second))
    images, texts = (unit(z + noise * rng.normal(size=z.shape) + rng.normal(size=width)).astype("f4") for z in sides)
    return Pairs(images, texts, image_of, np.arange(len(texts)), np.arange(count))


def shuffled(pairs, share=0.2, whole_images=False):
    key = "image_of" if whole_images else "text_of"
    values = getattr(pairs, key)
    chosen, moved = np.random.default_rng(1).permutation(values.max() + 1), np.arange(values.max() + 1)
    chosen = chosen[: int(share * len(chosen))]
    moved[chosen] = np.roll(chosen, 1)
    return pairs._replace(**{key: moved[values]}), moved[values] != values


@pytest.mark.parametrize(
    ("captions", "aligned", "whole_images"),
    [(1, True, False), (1, False, False), (3, True, False), (3, True, True), (2, True, True)],
)
def test_shuffled_captions_come_first_and_are_counted(captions, aligned, whole_images):
    pairs, is_wrong = shuffled(views(500, captions, aligned), whole_images=whole_images)
    found = judge_pairs(pairs)
    assert is_wrong[found.order[: is_wrong.sum()]].mean() > 0.9
    assert found.is_sharp and found.share == pytest.approx(0.2, abs=0.06)
    assert (np.diff(found.wrong[found.order]) <= 0).all() and is_wrong[found.wrong > 0.5].mean() > 0.9
    owner = views(500, captions).image_of
    assert np.mean([owner[text] == pairs.image_of[n] for n, text in found.better.items() if is_wrong[n]]) > 0.7


def test_clean_pairs_are_not_accused_and_a_blind_model_says_so():
    clean = judge_pairs(views(500))
    assert clean.share < 0.02 and (clean.wrong > 0.5).sum() <= 5
    assert "Do not trust" in judge_pairs(shuffled(views(500), share=1)[0]).verdict()
    assert not judge_pairs(views(500, noise=2.5)).is_sharp


def test_weights_that_could_learn_each_pair_by_heart_do_not_vouch_for_it():
    """Unrelated sides with more dimensions than pairs, and each pair thrice in its group."""
    rng, own = np.random.default_rng(0), np.arange(120).repeat(3)
    images, texts = (unit(rng.normal(size=(120, 200))[own]).astype("f4") for _ in "xs")
    pairs = Pairs(images, texts, np.arange(360), np.arange(360), own)
    assert judge_pairs(pairs, False).beaten.mean() < 0.6
    assert judge_pairs(pairs._replace(groups=np.arange(360)), False).beaten.mean() > 0.9


def test_no_fit_sees_the_group_of_a_pair_that_it_judges(monkeypatch):
    pairs, fitted_to, seen = views(300)._replace(groups=np.arange(300) // 3), spaces.Spaces.fitted_to, []
    monkeypatch.setattr(spaces.Spaces, "fitted_to", lambda self, rows: seen.append(rows) or fitted_to(self, rows))
    judge_pairs(pairs, False)
    judged = [np.setdiff1d(np.arange(300), rows) for rows in seen]
    assert sorted(np.concatenate(judged)) == list(range(300))
    assert not any(np.isin(own // 3, rows // 3).any() for own, rows in zip(judged, seen, strict=True))


@pytest.mark.parametrize("count", [1, 2, 7, 70])
@pytest.mark.parametrize("alike", [False, True])
def test_tiny_and_collapsed_data_get_finite_scores(count, alike):
    pairs = views(count)
    pairs = pairs._replace(images=pairs.images[[0] * count], text_of=pairs.text_of * 0) if alike else pairs
    found = judge_pairs(pairs)
    assert np.isfinite(found.wrong).all() and sorted(found.order) == list(range(count)) and found.verdict()
    assert not len(outliers(pairs.images, pairs.groups))


def test_wrong_labels_and_strays_are_found_and_rare_classes_are_not_accused():
    rng, classes = np.random.default_rng(0), np.r_[np.arange(298) % 6, 6, 6]
    images = unit(rng.normal(size=(7, 32))[classes] + 0.4 * rng.normal(size=(300, 32))).astype("f4")
    given = classes.copy()
    given[:12] = (classes[:12] + 1) % 6
    found = judge_labels(images, csr_array(np.eye(7)[given]), np.arange(300))
    assert np.flatnonzero(found.likelier >= 0).tolist() == list(range(12))
    assert (found.likelier[:12] == classes[:12]).all()
    assert sorted(outliers(images, np.arange(300))) == [298, 299]
