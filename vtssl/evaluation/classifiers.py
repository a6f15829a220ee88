"""Linear classifiers of features of unit length, the choice among them by stratified folds, and their thresholds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import log_expit, log_softmax

from vtssl.auditing.labels import discriminants
from vtssl.auditing.samples import FOLDS, some
from vtssl.data.sampling.samplers import rarest_labels
from vtssl.evaluation.probe_fitting import MANY_CLASSES, fit_probe
from vtssl.inference.stored_probe import Limits, StoredProbe

NAMES, DISCRIMINANT, PROBE = "class names", "discriminant analysis", "a linear probe"
# The first of each is used if no class has two images.
_RIDGES, _PRIORS, _NAME_SHARES = (3.0, 0.3, 10.0), (100.0, 10.0), (0.25, 0.0, 0.6)
# With few images the very best in folds is partly luck, and the mean of several does better on new ones.
_AVERAGED = 3
_CLOSENESS_RIDGE, _CLOSENESS_NAMES = 10.0, 0.4
# A little under a tenth, so that nine in ten new images pass although the quantile is only estimated.
_REFUSED = 0.08
_FEWEST_FOR_LIMITS, _FEWEST_FOR_OWN_THRESHOLD = 10, 10
MOST_IN_FOLDS, _MOST_TO_CALIBRATE = 10_000, 2000
_SCALES = 2.0 ** np.arange(-3, 6, 0.25)


class Examples(NamedTuple):
    x: np.ndarray
    labels: np.ndarray
    """Booleans (images, classes)."""

    def at(self, rows: np.ndarray) -> "Examples":
        return Examples(self.x[rows], self.labels[rows])


class Way(NamedTuple):
    kind: str
    penalty: float = 0
    names: float = 0
    """The weight of the class names' scores, beside the fitted ones."""

    def __str__(self) -> str:
        return self.kind + f" with {NAMES}" * bool(self.names)


_CLOSENESS = Way(DISCRIMINANT, _CLOSENESS_RIDGE, _CLOSENESS_NAMES)


class Chosen(NamedTuple):
    probe: StoredProbe
    way: Way
    """The best of those that it is the mean of."""
    accuracies: dict[str, float]
    """The best balanced accuracy of each kind, out of fold."""
    out_of_fold: np.ndarray
    """The logits of each example, from weights that were fitted without it."""


def choose_classifier(
    examples: Examples, groups: np.ndarray, names: np.ndarray | None, classes: list[str], exclusive: bool
) -> Chosen:
    """A layer is (width + 1, classes), with the biases last. `names` is the one that scores by the class names."""
    ways = _ways(names is not None, len(classes))
    rows = np.sort(some(np.arange(len(groups)), MOST_IN_FOLDS))
    sample, folds = examples.at(rows), stratified_folds(examples.labels[rows], groups[rows])
    scores = {way: np.zeros(sample.labels.shape, np.float32) for way in (*ways, _CLOSENESS)}
    is_judged = np.zeros(len(rows), dtype=bool)
    for fold in np.unique(folds):
        seen = sample.at(folds != fold)
        # An image whose class no other fold has says nothing of the classifier that all the images give.
        is_judged[folds == fold] = ~(sample.labels[folds == fold] & ~seen.labels.any(axis=0)).any(axis=1)
        for way, layer in _fitted(list(scores), seen, names, exclusive) if len(seen.x) else ():
            scores[way][folds == fold] = applied(layer, sample.x[folds == fold])
    truth = sample.labels[is_judged]
    found = {way: float(balanced_hits(truth, scores[way][is_judged]).mean()) for way in ways if truth.any()}
    # Several ways often get every image right. Those with the widest margins are then the safest.
    ranked = sorted(found, key=lambda way: (round(found[way], 9), _margin(scores[way][is_judged], truth)), reverse=True)
    best = ranked[:_AVERAGED] or ways[:1]
    layers = dict(_fitted([*best, _CLOSENESS], examples, names, exclusive))
    layer, held_out = (np.mean([own[way] for way in best], axis=0) for own in (layers, scores))
    scale, shift = _calibration(held_out[is_judged], truth, exclusive)
    limits = limits_of(layers[_CLOSENESS], scores[_CLOSENESS][is_judged], truth) if exclusive else None
    logits = np.full(examples.labels.shape, np.nan, np.float32)
    logits[rows] = scale * held_out + shift
    accuracies = {way.kind: accuracy for way, accuracy in sorted(found.items(), key=lambda item: item[1])}
    return Chosen(_probe(layer, scale, shift, classes, exclusive, limits), best[0], accuracies, logits)


def by_names(names: np.ndarray, held_out: Examples, classes: list[str], exclusive: bool) -> StoredProbe:
    """The classifier of the class names alone. `held_out` examples give its scale and its thresholds."""
    names = _standardised(names, held_out.x)
    scores = applied(names, held_out.x)
    limits = limits_of(names, scores, held_out.labels) if exclusive else None
    return _probe(names, *_calibration(scores, held_out.labels, exclusive), classes, exclusive, limits)


def limits_for(train: Examples, held_out: Examples) -> Limits | None:
    """For any other classifier of exclusive classes that was fitted to `train`."""
    ((_, layer),) = _fitted([_CLOSENESS], train, None, True)
    known = held_out.at(held_out.labels @ train.labels.any(axis=0))
    return limits_of(layer, applied(layer, known.x), known.labels)


def limits_of(layer: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Limits | None:
    """From the `scores` that held-out examples got by such a layer."""
    if len(scores) < _FEWEST_FOR_LIMITS:
        return None
    floor = np.quantile(scores.max(axis=1), [_REFUSED], method="weibull")
    return Limits(
        *(np.ascontiguousarray(a, np.float32) for a in (layer[:-1].T, layer[-1], _thresholds(scores, labels), floor))
    )


def applied(layer: np.ndarray, x: np.ndarray) -> np.ndarray:
    return x @ layer[:-1] + layer[-1]


def balanced_hits(labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A value for each image, whose mean is the balanced accuracy: the mean of the classes' recalls.

    An image with k labels is given the k classes that score highest.
    """
    is_given = (-scores).argsort(axis=1, kind="stable").argsort(axis=1) < labels.sum(axis=1, keepdims=True)
    counts = labels.sum(axis=0)
    return (labels & is_given) @ (1 / counts.clip(1)) * len(labels) / max(1, np.count_nonzero(counts))


def stratified_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A fold for each example. The groups of a class are dealt out in turn, each as a whole."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    order = some(np.arange(len(first)), len(first))
    order = order[rarest_labels(labels)[first[order]].argsort(kind="stable")]
    return order.argsort()[group] % FOLDS


def _margin(scores: np.ndarray, labels: np.ndarray) -> float:
    return float(np.min(np.where(labels, scores, np.inf).min(axis=1) - np.where(labels, -np.inf, scores).max(axis=1)))


def _ways(has_names: bool, classes: int) -> list[Way]:
    fitted = [Way(DISCRIMINANT, ridge) for ridge in _RIDGES]
    fitted += [Way(PROBE, prior) for prior in _PRIORS if classes <= MANY_CLASSES]
    return [way._replace(names=s) for way in fitted for s in _NAME_SHARES] + [Way(NAMES)] if has_names else fitted


def _fitted(
    ways: list[Way], examples: Examples, names: np.ndarray | None, exclusive: bool
) -> Iterator[tuple[Way, np.ndarray]]:
    """Each layer's scores have a standard deviation of 1, so that they can be added, and compared between folds."""
    x, labels = examples
    alone, skill = {}, 0.0
    if names is not None:
        # Centred, since some names are close to every image. They count as far as they beat chance.
        alone[Way(NAMES)] = centred = _standardised(np.vstack([names[:-1], -x.mean(axis=0) @ names[:-1]]), x)
        chance = labels.mean()
        skill = max(0, (balanced_hits(labels, applied(centred, x)).mean() - chance) / max(1 - chance, 1e-9))
    for way in ways:
        if (own := way._replace(names=0)) not in alone:
            alone[own] = _standardised(_layer(own, examples, exclusive), x)
            # A class with no example could otherwise outscore those that have some.
            alone[own][-1, ~labels.any(axis=0)] = applied(alone[own], x[:_MOST_TO_CALIBRATE]).min() - 1
        yield way, alone[own] + way.names * skill * alone.get(Way(NAMES), 0)


def _layer(way: Way, examples: Examples, exclusive: bool) -> np.ndarray:
    """With no prior for frequent classes, since the aim is the balanced accuracy."""
    (x, labels), counts = examples, examples.labels.sum(axis=0)
    layer, known = np.zeros((x.shape[1] + 1, len(counts)), np.float32), counts > 0
    if way.kind == DISCRIMINANT:
        mean = x.mean(axis=0)
        weight, bias = discriminants((x - mean).astype(float), csr_array(labels[:, known].astype(float)), way.penalty)
        layer[:, known] = np.vstack([weight, bias - np.log(counts[known]) - mean @ weight])
    elif (labels.any(axis=0) & ~labels.all(axis=0)).any():
        probe = fit_probe(torch.from_numpy(x), torch.from_numpy(labels), exclusive, way.penalty / len(x), 0)
        bias = (probe.biases - probe.mean @ probe.weights).numpy() - np.log(counts.clip(1) / len(x))
        layer[:, known] = np.vstack([probe.weights.numpy(), bias])[:, known]
    return layer


def _standardised(layer: np.ndarray, x: np.ndarray) -> np.ndarray:
    scores = applied(layer, x[some(np.arange(len(x)), _MOST_TO_CALIBRATE)])
    spread = (scores - scores.mean(axis=1, keepdims=True)).std() if len(x) else 0
    return layer / (spread if spread > 1e-9 else 1)


def _calibration(scores: np.ndarray, labels: np.ndarray, exclusive: bool) -> tuple[float, np.ndarray]:
    """The scale that makes held-out labels likeliest. With several labels, the shift puts each threshold at a half."""
    shift = np.zeros(labels.shape[1]) if exclusive else -_thresholds(scores, labels)
    rows = some(np.arange(len(scores)), _MOST_TO_CALIBRATE)
    # Smoothed as in Platt's scaling, or a few examples that are all right would make it certain of anything.
    doubt = 1 / (len(rows) + 2)
    scores, labels = scores[rows] + shift, labels[rows] * (1 - doubt) + doubt / labels.shape[1]

    def likelihood(scale: float) -> float:
        if exclusive:
            return (labels * log_softmax(scale * scores, axis=1)).sum()
        return (labels * log_expit(scale * scores) + (1 - labels) * log_expit(-scale * scores)).sum()

    scale = float(max(_SCALES, key=likelihood)) if len(rows) else 1.0
    return scale, scale * shift


def _thresholds(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Those with the best F1. A class with few examples gets the one that is best for all classes together."""
    common = _best_f1(scores.ravel(), labels.ravel())
    has_many = labels.sum(axis=0) >= _FEWEST_FOR_OWN_THRESHOLD
    return np.array([_best_f1(s, y) if own else common for s, y, own in zip(scores.T, labels.T, has_many, strict=True)])


def _best_f1(scores: np.ndarray, labels: np.ndarray) -> float:
    if not labels.any():
        return 1.0
    order = (-scores).argsort(kind="stable")
    last = (labels[order].cumsum() / (np.arange(1, len(order) + 1) + labels.sum())).argmax()
    return float(np.append(scores[order], scores.min() - 1)[last : last + 2].mean())


def _probe(
    layer: np.ndarray, scale: float, shift: np.ndarray, classes: list[str], exclusive: bool, limits: Limits | None
) -> StoredProbe:
    weight, bias = (part.astype(np.float32) for part in (scale * layer[:-1].T, scale * layer[-1] + shift))
    return StoredProbe(weight, bias, classes, exclusive, "image", unit=True, limits=limits)
