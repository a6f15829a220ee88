"""The linear probe: logistic regression on frozen features."""

import numpy as np
import torch

from vtssl.auditing.samples import unit
from vtssl.errors import CannotScore
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.classifiers import Examples, limits_for
from vtssl.evaluation.context import Context
from vtssl.evaluation.metrics import CLASSIFICATION, scorable, score_logits
from vtssl.evaluation.probe_fitting import MANY_CLASSES, FittedProbe, fit_probe
from vtssl.inference.stored_probe import Limits, StoredProbe
from vtssl.runtime.devices import with_float64
from vtssl.settings.config import for_probes
from vtssl.storage.runs import Result

_FEWEST_OF_A_CLASS = 5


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


def _store(probe: FittedProbe, context: Context) -> None:
    file = context.run.probe
    if context.replaces_probe or not file.exists() or StoredProbe.read(file).weights not in (None, context.weights):
        settings = {key: value for key, value in context.config.flat().items() if for_probes(key) and key != "device"}
        bias, origin = probe.biases - probe.mean @ probe.weights, (context.weights, context.source.describe(), settings)
        layer = probe.weights.T.numpy(), bias.numpy(), context.classes, context.exclusive, context.modality
        StoredProbe(*layer, *origin, limits=_limits(context)).write(file)


def _limits(context: Context) -> Limits | None:
    if not context.exclusive or context.modality != "image":
        return None
    splits = context.labelled_train, context.labelled_val
    return limits_for(*(Examples(unit(z.numpy()), labels) for z, labels in splits))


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
