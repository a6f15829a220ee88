"""Nearest-neighbour classification."""

import numpy as np
import torch
from torch import Tensor

from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context, Labelled
from vtssl.evaluation.metrics import CLASSIFICATION
from vtssl.runtime.devices import CPU
from vtssl.storage.runs import Result

_SCORES_AT_ONCE = 2**24


class NearestNeighbour(Evaluation):
    title, baseline, metrics = "Nearest neighbour", "Commonest class", CLASSIFICATION
    counts = "{count:,} {split} {unit}, among {train_count:,} labelled {unit}."
    headlines = {"top1": "of {unit} get a right label from their nearest neighbour"}

    def applies(self, context: Context) -> bool:
        return context.has_labels

    def run(self, context: Context) -> Result:
        groups, device = context.labelled_groups, context.model.device
        scores = score_neighbours(context.labelled_train, context.labelled_val, device, groups)
        return context.about(len(context.labelled_val.z)) | context.about_train() | scores


def score_neighbours(
    train: Labelled, val: Labelled, device: torch.device = CPU, groups: np.ndarray | None = None
) -> Result:
    """The share of images whose nearest training image, by cosine, has one of their labels."""
    nearest = nearest_rows(train.z, val.z, device)
    right = bootstrap.mean((train.labels[nearest] & val.labels).any(axis=1))
    commonest = val.labels[:, train.labels.sum(axis=0).argmax()]
    scores = bootstrap.with_intervals({"top1": right}, len(nearest) if groups is None else groups)
    return scores | {"baseline_top1": float(commonest.mean())}


def nearest_rows(known: Tensor, queries: Tensor, device: torch.device) -> np.ndarray:
    """For each query, the row of `known` with the highest cosine."""
    known = known.to(device)
    lengths = known.norm(dim=1).clamp(min=1e-12)
    blocks = queries.to(device).split(max(1, _SCORES_AT_ONCE // len(lengths)))
    return torch.cat([(block @ known.T / lengths).argmax(dim=1) for block in blocks]).cpu().numpy()
