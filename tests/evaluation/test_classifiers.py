import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from vtssl.auditing.samples import unit
from vtssl.evaluation.classifiers import NAMES, Examples, balanced_hits, choose_classifier, stratified_folds

CENTRES = np.random.default_rng(0).normal(size=(8, 24))


def drawn(each, noise, seed, classes=6):
    labels = np.eye(8, dtype=bool)[np.arange(classes).repeat(each)]
    x = labels @ CENTRES + noise * np.random.default_rng(seed).normal(size=(len(labels), 24))
    return Examples(unit(x).astype(np.float32), labels[:, :classes])


def chosen(examples, names=None):
    return choose_classifier(examples, np.arange(len(examples.x)), names, list("abcdef"), True)


def test_balanced_hits_average_to_scikit_learns_figure():
    rng = np.random.default_rng(0)
    truth, scores = rng.choice(4, 200, p=[0.7, 0.2, 0.07, 0.03]), rng.normal(size=(200, 4))
    found = balanced_hits(np.eye(4, dtype=bool)[truth], scores).mean()
    assert found == pytest.approx(balanced_accuracy_score(truth, scores.argmax(axis=1)))


def test_folds_spread_each_class_and_keep_groups_whole():
    labels, groups = np.eye(3, dtype=bool)[np.arange(3).repeat(20)], np.arange(60) // 2
    folds = stratified_folds(labels, groups)
    assert (folds[::2] == folds[1::2]).all()
    assert [np.bincount(folds[own]).tolist() for own in labels.T] == [[4] * 5] * 3


def test_good_names_are_used_and_misleading_ones_are_not():
    examples, test = drawn(4, 2.0, 1), drawn(200, 2.0, 2)
    good = np.vstack([unit(CENTRES[:6]).T, np.zeros(6)]).astype(np.float32)
    alone, helped, misled = (chosen(examples, names) for names in (None, good, np.roll(good, 1, axis=1)))
    accuracy = [balanced_hits(test.labels, own.probe.logits(test.x)).mean() for own in (alone, helped, misled)]
    assert accuracy[1] > accuracy[0] + 0.05 and NAMES in str(helped.way)
    assert accuracy[2] > accuracy[0] - 0.03


def test_labels_that_say_nothing_score_at_chance_in_folds():
    examples = drawn(30, 1e3, 1)
    assert max(chosen(examples).accuracies.values()) < 0.3


def test_the_floor_keeps_nine_in_ten_new_images():
    limits, test = chosen(drawn(30, 0.7, 1)).probe.limits, drawn(300, 0.7, 2, classes=8)
    passes = limits.scores(test.x).max(axis=1) >= limits.floor
    assert 0.87 < passes[:1800].mean() < 0.97
    assert passes[1800:].mean() < 0.3
