"""Zero-shot classification: an image gets the class whose name, as a caption, is nearest to it."""

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from vtssl.data.records import as_captions
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context, Labelled
from vtssl.evaluation.metrics import CLASSIFICATION, best_is_right, confusion
from vtssl.storage.runs import Result


class ZeroShot(Evaluation):
    title, baseline, metrics = "Zero-shot", "Chance", CLASSIFICATION
    counts = "{images:,} {split} images and {classes:,} classes, each as “{prompt}”."
    headlines = {"top1": "of images get a right label from the class names alone"}

    def applies(self, context: Context) -> bool:
        named = context.aligned and context.val.label_counts().any() and not all(map(str.isdigit, context.classes))
        return bool(named) and len(context.classes) > 1

    def run(self, context: Context) -> Result:
        model, prompt, (z, labels) = context.model, context.config.probe.prompt, context.labelled_val
        texts = model.encode_texts([prompt.replace("{}", name) for name in as_captions(context.classes)], True)
        images = Labelled(model.project(z, "image"), labels)
        scores = score_zero_shot(images, texts, context.exclusive, context.labelled_groups)
        if context.exclusive:
            scores["confusion"] = confusion(labels, _similarities(images.z, texts), context.classes)
        return context.about(len(z)) | {"prompt": prompt} | scores


def score_zero_shot(images: Labelled, prompts: Tensor, exclusive: bool, groups: np.ndarray | None = None) -> Result:
    """Scores projected images against projected prompts. An image is right if it has the nearest class's label."""
    truth, scores = images.labels, _similarities(images.z, prompts)
    statistics = {"top1": bootstrap.mean(best_is_right(truth, scores))}
    # No label was used, so the baseline is a guess at random.
    baselines = {"baseline_top1": float(truth.mean())}
    if not exclusive:
        statistics["mean_average_precision"] = bootstrap.mean_average_precision(truth, scores)
        baselines["baseline_mean_average_precision"] = float(truth[:, truth.any(axis=0)].mean())
    figures = bootstrap.with_intervals(statistics, len(truth) if groups is None else groups)
    return figures | baselines | {"classes": len(prompts)}


def _similarities(images: Tensor, prompts: Tensor) -> np.ndarray:
    return (F.normalize(images) @ F.normalize(prompts).T).numpy()
