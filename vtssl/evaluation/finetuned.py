"""A fine-tuned model's own classifier, scored with the linear probe's metrics on the probe's validation set."""

import torch

from vtssl.data.records import class_key
from vtssl.evaluation.base import Evaluation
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
        model, columns = context.model, {class_key(name): column for column, name in enumerate(context.classes)}
        with model.inferring():
            logits = model.classifier.linear(scorable(context).z.to(model.device)).cpu()
        # A class that the model lacks is never predicted.
        placed = torch.full((len(logits), len(columns)), min(logits.min().item(), 0) - 1)
        shared = [column for column, name in enumerate(model.classes) if class_key(name) in columns]
        placed[:, [columns[class_key(model.classes[column])] for column in shared]] = logits[:, shared]
        scores = score_logits(context, placed.numpy(), context.train.label_matrix(context.classes))
        return scores | {"label_share": context.trained.probe.label_share}
