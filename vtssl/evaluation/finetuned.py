"""A model's own classifier, scored with the linear probe's metrics on the probe's validation set."""

import numpy as np

from vtssl.data.records import class_key
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.classifiers import balanced_hits
from vtssl.evaluation.context import Context
from vtssl.evaluation.metrics import CLASSIFICATION, scorable, score_logits
from vtssl.network.heads.classifier import Classifier
from vtssl.storage.runs import Result


class FineTuned(Evaluation):
    title, baseline, metrics = "Fine-tuned model", "Class frequencies", CLASSIFICATION
    counts = "Fine-tuned on {label_share:.0%} of the labels, and scored on {count:,} {split} {unit}."
    headlines = {
        "micro_roc_auc": "micro ROC-AUC of the fine-tuned model",
        "top1": "of {unit} get their label from the fine-tuned model",
    }

    def applies(self, context: Context) -> bool:
        head = context.model.task
        if not (isinstance(head, Classifier) and context.has_labels):
            return False
        return set(map(class_key, context.splits.train.classes)) <= set(map(class_key, head.classes))

    def run(self, context: Context) -> Result:
        model = context.model
        with model.inferring():
            logits = model.classifier.linear(scorable(context).z.to(model.device)).cpu().numpy()
        scores = score_logits(context, _placed(logits, context), context.train.label_matrix(context.classes))
        return scores | {"label_share": context.trained.probe.label_share}


class Classified(Evaluation):
    """The classifier that `adapt` fitted. That of its start goes by the class names alone."""

    title, baseline = "Classifier", "Class frequencies"
    metrics = {"balanced_accuracy": "Balanced accuracy"} | CLASSIFICATION
    headlines = {"balanced_accuracy": "of a class's images get its label, on average over the classes"}

    def applies(self, context: Context) -> bool:
        head = context.model.fitted_classifier
        if not (head and context.modality == "image" and context.val.label_counts().any()):
            return False
        return not set(map(class_key, head.classes)).isdisjoint(map(class_key, context.val.classes))

    def run(self, context: Context) -> Result:
        head, (z, labels), records = context.model.fitted_classifier, scorable(context), context.val_features.records
        assert head is not None
        logits = head.probe().logits(z.numpy())
        # The images that helped to fit it count with what they got out of fold.
        held_out = dict(zip(head.digests.tolist(), head.out_of_fold.cpu().numpy(), strict=True))
        for row, digest in enumerate(records.digests[records.answered(not context.exclusive)].tolist()):
            logits[row] = held_out.get(digest, logits[row])
        logits = _placed(logits, context)
        balanced = {"balanced_accuracy": bootstrap.mean(balanced_hits(labels, logits))}
        known = context.train.label_matrix(context.classes) if context.has_labels else labels
        return score_logits(context, logits, known) | bootstrap.with_intervals(balanced, context.labelled_groups)


def _placed(logits: np.ndarray, context: Context) -> np.ndarray:
    """With a column for each class of the data. One that the model lacks is never predicted."""
    columns, own = {class_key(name): column for column, name in enumerate(context.classes)}, context.model.classes
    placed = np.full((len(logits), len(columns)), min(logits.min(), 0) - 1, np.float32)
    shared = [column for column, name in enumerate(own) if class_key(name) in columns]
    placed[:, [columns[class_key(own[column])] for column in shared]] = logits[:, shared]
    return placed
