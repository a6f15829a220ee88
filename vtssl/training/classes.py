"""Labels and no captions: the stage `fit_classifier`, and the validation of the stages that follow it."""

from collections.abc import Callable

import numpy as np
import torch

from vtssl.auditing.samples import unit
from vtssl.data.records import as_captions, distinct_classes
from vtssl.evaluation.classifiers import MOST_IN_FOLDS, Examples, applied, balanced_hits, by_names, choose_classifier
from vtssl.network.heads.fitted_classifier import FittedClassifier
from vtssl.network.model import Model
from vtssl.network.trainable import add_classifier
from vtssl.training.job import BaseStage, Kept
from vtssl.training.one_pass import one_pass
from vtssl.training.recall import PairFeatures, Recall, Scores
from vtssl.training.start import keep_start, recall_of


class FitClassifier(BaseStage):
    """Stratified folds choose among the class names, discriminant analysis and a linear probe."""

    def run(self) -> Kept:
        job, model = self.job, self.job.model
        assert job.whole.records is not None
        found, whole = [one_pass(job, self.index).all_features()], job.whole.records
        classes = [name for name, count in zip(whole.classes, whole.class_counts(), strict=True) if count]
        exclusive = not whole.multi_label
        # With no stage left for it to judge, a share that was held out of the training set helps to fit.
        data, may_train = job.plan.data, job.plan.steps or (job.budget.is_planning and job.usual.steps)
        is_small = not data.can_judge_classes and data.examples + data.val_examples <= MOST_IN_FOLDS
        if is_joined := bool(job.val and data.is_val_held_out and is_small and not may_train):
            found.append(recall_of(job, self.config).all_features())
            classes = distinct_classes([*classes, *(name for row in found[1].records for name in row.labels)])
        parts = [_examples(features, classes) for features in found]
        examples = Examples(*map(np.concatenate, zip(*parts, strict=True)))
        groups = np.concatenate([2 * features.groups.numpy() + place for place, features in enumerate(found)])
        names = names_layer(model, classes, job.plan.config.probe.prompt, found[0].images)

        add_classifier(model, start := FittedClassifier(model.width, classes, exclusive))
        start.hold(by_names(names, parts[0], classes, exclusive))
        keep_start(job)
        # Heads that were fitted to these very labels would flatter the names in every fold.
        offered = names if job.plan.config.init else None
        chosen = self.processes.on_main(lambda: choose_classifier(examples, groups, offered, classes, exclusive))
        held_out = len(parts[-1].x) * is_joined
        add_classifier(model, fitted := FittedClassifier(model.width, classes, exclusive, held_out))
        fitted.hold(chosen.probe)
        if held_out:
            fitted.digests.copy_(torch.from_numpy(found[1].records.digests[found[1].rows]))
            fitted.out_of_fold.copy_(torch.from_numpy(chosen.out_of_fold[-held_out:]))
        job.note_training()
        about = {"fitted": "classifier", "way": str(chosen.way), "folds": chosen.accuracies, "images": len(groups)}
        if may_train and job.plan.config.train.keep == "best":
            scores = recall_of(job, self.config, kind=Accuracy)()
            assert scores is not None
            job.selection.follow(self.config.train, job.val_identity(), names=())
            job.selection.begin(scores)
            job.selection.offer(scores, about)
        return {"step": 0, "share": 1.0, "metric": Accuracy.metric} | about


class Accuracy(Recall):
    """The balanced accuracy of the model's classifier. Towers that have trained classify by the class names."""

    metric = "balanced_accuracy"

    def __call__(self, stopping: Callable[[], bool] = bool, is_trained: bool = False) -> Scores | None:
        if (features := self.features(stopping)) is None:
            return None
        head = self.model.fitted_classifier
        assert head is not None
        examples = _examples(features, head.classes)
        logits = head.probe().logits(examples.x)
        if is_trained:  # They trained on the bare names.
            names = names_layer(self.model, head.classes, "{}", features.images)
            head.hold(by_names(names, examples, head.classes, head.exclusive))
            logits = applied(names, examples.x)  # Without the thresholds, which these very labels have set.
        hits = balanced_hits(examples.labels, logits) * np.isfinite(logits).all()
        return features.grouped(torch.from_numpy(hits), self.metric)


def _examples(features: PairFeatures, classes: list[str]) -> Examples:
    """Labels that are none of `classes` are dropped."""
    records = features.records
    every = distinct_classes([*classes, *records.classes])
    labels = records.label_matrix(every)[features.rows, : len(classes)]
    return Examples(unit(features.images.float().nan_to_num(0, 0, 0).numpy()), labels)


def names_layer(model: Model, classes: list[str], prompt: str, images: torch.Tensor) -> np.ndarray:
    """The layer that scores unit-length features by the cosine of their embedding with each class's prompt."""
    texts = model.encode_texts([prompt.replace("{}", name) for name in as_captions(classes)], projected=True)
    length = images.norm(dim=1).mean().item()
    with model.inferring():
        axes = torch.cat([length * torch.eye(model.width), torch.zeros(1, model.width)]).to(model.log_temperature)
        layer = model.projection("image")(axes).float().cpu() @ texts.T
    layer[:-1] -= layer[-1].clone()
    return layer.nan_to_num(0, 0, 0).numpy()
