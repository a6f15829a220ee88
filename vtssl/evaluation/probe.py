"""The linear probe: logistic regression on frozen features, with its L2 penalty chosen on held-out training rows."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import Bar
from vtssl.errors import CannotScore
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.logistic import Logistic
from vtssl.evaluation.metrics import CLASSIFICATION, scorable, score_logits
from vtssl.inference.stored_probe import StoredProbe
from vtssl.objectives.predictive import frequency_logits
from vtssl.runtime.devices import with_float64
from vtssl.settings.config import for_probes
from vtssl.storage.runs import Result

PENALTIES = [10 ** (exponent / 2) for exponent in range(2, -13, -1)]

# Labels such as product numbers give a class for every few rows. A fit would then take the square of the rows.
MANY_CLASSES, _FEWEST_OF_A_CLASS = 1000, 5

_ROWS_AT_ONCE = 4096
# Comparing two penalties takes less exactness than the final fit.
_PATH_TOLERANCE = 1e-5


class LinearProbe(Evaluation):
    title, baseline, metrics = "Linear probe", "Class frequencies", CLASSIFICATION
    counts = "Fitted on {train_count:,} {unit} with penalty {penalty:.2g}, and scored on {count:,} {split} {unit}."
    headlines = {
        "micro_roc_auc": "micro ROC-AUC of a linear probe on the features of {unit}",
        "top1": "of {unit} get their label from a linear probe",
    }

    def applies(self, context: Context) -> bool:
        return context.has_labels

    def run(self, context: Context) -> Result:
        val, probe, train = scorable(context), probe_of(context), context.labelled_train
        scores = score_logits(context, probe(val.z).numpy(), train.labels)
        # With probe.shots, a probe for the test set is fitted on test images, so none is kept.
        if context.run.split == "val":
            context.processes.on_main(lambda: _store(probe, context))
        return scores | context.about_train() | {"penalty": probe.penalty}


def _store(probe: "FittedProbe", context: Context) -> None:
    file = context.run.probe
    if context.replaces_probe or not file.exists() or StoredProbe.read(file).weights not in (None, context.weights):
        settings = {key: value for key, value in context.config.flat().items() if for_probes(key) and key != "device"}
        bias, origin = probe.biases - probe.mean @ probe.weights, (context.weights, context.source.describe(), settings)
        layer = probe.weights.T.numpy(), bias.numpy(), context.classes, context.exclusive, context.modality
        StoredProbe(*layer, *origin).write(file)


class FittedProbe(NamedTuple):
    mean: Tensor
    weights: Tensor
    biases: Tensor
    penalty: float

    def __call__(self, features: Tensor) -> Tensor:
        """The logits (rows, classes) of features."""
        return (features - self.mean) @ self.weights + self.biases


def probe_of(context: Context) -> FittedProbe:
    """The probe of all labels that may be used."""

    def fit() -> FittedProbe:
        examples, classes = len(context.train), np.count_nonzero(context.train.class_counts())
        if classes > MANY_CLASSES and context.train.label_counts().sum() < _FEWEST_OF_A_CLASS * classes:
            raise CannotScore(
                f"The {examples:,} labelled examples have {classes:,} classes. Beyond {MANY_CLASSES:,}, a probe "
                f"needs {_FEWEST_OF_A_CLASS} examples of each on average. If the labels are ids, name another column "
                "with data.label_column."
            )
        (z, labels), config = context.labelled_train, context.config
        z, show = z.to(with_float64(context.model.device)), context.processes.is_main
        return fit_probe(z, torch.from_numpy(labels), context.exclusive, config.probe.penalty, config.seed, show)

    return context.once("probe", fit)


def fit_probe(
    features: Tensor, labels: Tensor, exclusive: bool, penalty: float | None, seed: int, show: bool = False
) -> FittedProbe:
    """Fits `labels`, which are booleans (rows, classes). With no `penalty`, a held-out fifth of the rows chooses it."""
    if not _varying(labels).any():
        raise CannotScore("All training examples have the same labels, so a probe has nothing to learn.")
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(seed))
    mean, basis = _principal_axes(features)
    x = features.new_ones(len(features), len(basis) + 1)
    for block, rows in zip(x.split(_ROWS_AT_ONCE), order.split(_ROWS_AT_ONCE), strict=True):
        block[:, :-1] = (features[rows] - mean) @ basis
    y = labels[order].to(x)
    weights = x.new_zeros(x.shape[1], y.shape[1])
    weights[-1] = frequency_logits(y.sum(dim=0), len(y), exclusive)
    if penalty is None:
        penalty = _choose_penalty(x, y, exclusive, weights, show)
    known = _varying(y)
    weights[:, known] = Logistic(x, y[:, known], exclusive).fit(penalty, weights[:, known])
    return FittedProbe(mean.cpu(), (basis @ weights[:-1]).cpu(), weights[-1].cpu(), penalty)


def _choose_penalty(x: Tensor, y: Tensor, exclusive: bool, weights: Tensor, show: bool) -> float:
    """Lowers the penalty until the held-out loss stops falling. Leaves the best fit in `weights`."""
    held = len(x) // 5
    known = _varying(y[held:])
    if not held or not known.any():
        raise CannotScore(f"{len(x)} labelled examples are too few to choose a penalty. Set --probe.penalty 0.1.")
    held_out, rest = (Logistic(x[rows], y[rows, known], exclusive) for rows in (slice(held), slice(held, None)))
    best_loss, best = math.inf, PENALTIES[0]
    with Bar("Choosing the penalty", len(PENALTIES), show=show) as bar:
        for penalty in PENALTIES:
            fitted = rest.fit(penalty, weights[:, known], _PATH_TOLERANCE)
            loss = held_out.loss(held_out.x @ fitted).sum().item()
            if loss >= best_loss:
                break
            best_loss, best, weights[:, known] = loss, penalty, fitted
            bar.advance(status=f"{penalty:.2g}")
    return best


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """The features' mean, and their principal axes divided by one common standard deviation.

    A rotation leaves the penalty as it is, and makes the Hessian nearly diagonal, which speeds up the fit.
    """
    blocks = features.split(_ROWS_AT_ONCE)
    mean = torch.stack([block.sum(dim=0, dtype=torch.float64) for block in blocks]).sum(dim=0) / len(features)
    mean = mean.to(features.dtype)
    covariance = mean.new_zeros(len(mean), len(mean), dtype=torch.float64)
    for block in blocks:
        covariance += (block - mean).T @ (block - mean) / len(features)
    variances, axes = torch.linalg.eigh(covariance)
    return mean, (axes / (variances.mean().sqrt().item() or 1.0)).to(features.dtype)


def _varying(labels: Tensor) -> Tensor:
    """The classes that can be fitted. For one that no row has, or every row, the best bias is infinite."""
    return labels.any(dim=0) & ~labels.all(dim=0)
