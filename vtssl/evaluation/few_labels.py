"""The linear probe with few labels: its accuracy against the number of labelled examples of each class."""

import numpy as np
import torch
from torch import Tensor

from vtssl.console import track
from vtssl.data.sampling.samplers import rarest_labels
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.logistic import Logistic
from vtssl.evaluation.metrics import best_is_right, scorable
from vtssl.evaluation.probe import MANY_CLASSES, probe_of
from vtssl.runtime.devices import with_float64
from vtssl.seeds import stable_hash
from vtssl.storage.runs import Result

LABELS, DRAWS = (1, 5, 20), 20
# The time grows with the square of the classes, so many get fewer draws, and none of more labels than this.
_FEW_CLASSES, _MOST_LABELS = 100, 5000

# So few labels cannot choose a penalty. It is that of a Gaussian prior under which a logit has this variance.
_LOGIT_VARIANCE = 20
_TOLERANCE = 1e-4


class FewLabels(Evaluation):
    title, baseline = "Probe with few labels", "Chance"
    metrics = {f"top1_{k}": f"Accuracy with {k} label{'s' * (k > 1)} a class" for k in LABELS}
    metrics["top1_all"] = "Accuracy with all labels"
    counts = (
        "Scored on {count:,} {split} {unit}. With few labels, a figure is the mean over {draws} draws of them, and its "
        "interval is over those draws."
    )

    def applies(self, context: Context) -> bool:
        return context.has_labels and not context.config.probe.shots and len(context.classes) <= MANY_CLASSES

    def run(self, context: Context) -> Result:
        train, val = context.labelled_train, scorable(context)
        right = bootstrap.mean(best_is_right(val.labels, probe_of(context)(val.z).numpy()))
        # The features of the training set need no labels, so all of them set the centre and the scale.
        mean, scale = train.z.mean(dim=0), train.z.var(dim=0).mean().sqrt().item() or 1.0
        device = with_float64(context.model.device)
        scored, accuracies = ((val.z - mean) / scale).to(device), {}

        def accuracy(rows: np.ndarray) -> float:
            logits = _logits(((train.z[rows] - mean) / scale).to(device), train.labels[rows], scored, context.exclusive)
            return best_is_right(val.labels, logits).mean()

        count = DRAWS if train.labels.shape[1] <= _FEW_CLASSES else DRAWS // 4
        draws = [places_in_class(train.labels, stable_hash(context.config.seed, "few", n)) for n in range(count)]
        sizes = [k for k in LABELS if np.sum(draws[0] < k) <= min(len(train.z) - 1, _MOST_LABELS)]
        for k in track(sizes, "Fitting probes to few labels", len(sizes), show=context.processes.is_main):
            found = [accuracy(np.flatnonzero(places < k)) for places in draws]
            accuracies[f"top1_{k}"] = bootstrap.mean(np.array(found))
        figures = bootstrap.with_intervals(accuracies, count) if accuracies else {}
        figures |= bootstrap.with_intervals({"top1_all": right}, context.labelled_groups)
        chance = {f"baseline_{key}": float(val.labels.mean()) for key in self.metrics if key in figures}
        about = {"draws": count, "labels_a_class": float(train.labels.sum() / train.labels.any(axis=0).sum())}
        return context.about(len(val.z)) | context.about_train() | about | figures | chance


def places_in_class(labels: np.ndarray, seed: int) -> np.ndarray:
    """Each example's place in a random order of its class. One with several labels counts under its rarest."""
    groups = rarest_labels(labels)
    order = np.lexsort((np.random.default_rng(seed).random(len(groups)), groups))
    places = np.empty(len(groups), dtype=np.int64)
    places[order] = np.arange(len(groups)) - groups[order].searchsorted(groups[order])
    return places


def _logits(z: Tensor, labels: np.ndarray, scored: Tensor, exclusive: bool) -> np.ndarray:
    """The logits of `scored` under a probe fitted to `z`. A class that is not among the labels is never predicted."""
    known, penalty = labels.any(axis=0), z.shape[1] / _LOGIT_VARIANCE / len(z)
    x, y = torch.column_stack([z, z.new_ones(len(z))]), torch.from_numpy(labels[:, known]).to(z)
    weights = Logistic(x, y, exclusive).fit(penalty, x.new_zeros(x.shape[1], y.shape[1]), _TOLERANCE)
    logits = np.full((len(scored), labels.shape[1]), -np.inf)
    logits[:, known] = (scored @ weights[:-1] + weights[-1]).cpu().numpy()
    return logits
