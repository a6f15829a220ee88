"""The stage `fit_text_head`: for a model that is aligned already, a new text head in closed form.

The image side stays as it is, since a SigLIP has no linear head there that an export could hold.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.auditing.samples import FOLDS, folds_of
from vtssl.console import log
from vtssl.network import trainable
from vtssl.network.heads.canonical import Canonical, Moments
from vtssl.training.job import BaseStage, Kept
from vtssl.training.one_pass import one_pass
from vtssl.training.recall import PairFeatures
from vtssl.training.selection import critical_t
from vtssl.training.start import keep_start, recall_of

# A ridge and a prior each. The larger they are, the closer the head stays to its start.
WAYS = ((3.0, 0.3), (1.0, 0.1), (10.0, 2.0))
_FEWEST_GROUPS, _MOST_IN_A_FOLD = 20, 500
_PAIRS_AT_ONCE = 4096
_TEMPERATURES = (0.01 * 2 ** np.arange(0, 4, 0.25)).tolist()
_CHANGED = ("text_head.weight", "text_head.bias")


class FitTextHead(BaseStage):
    """Folds of the training set prove its gain, which a small validation set could not."""

    def run(self) -> Kept:
        job, selection = self.job, self.job.selection
        keep_start(job)
        recall = recall_of(job, self.config)
        val = recall.embedded()
        before = val.scored(val.images, val.texts)
        selection.follow(self.config.train, job.val_identity(), _CHANGED)
        if selection.start is None:
            selection.begin(before)
        train = one_pass(job, self.index).embedded()
        job.note_training()
        if isinstance(job.model.text_head, nn.Linear) and (found := self.processes.on_main(lambda: _fitted(train))):
            mean, matrix, gains = found
            trainable.map_text_head(job.model, mean, matrix)
            val = recall.embedded()
            after = val.scored(val.images, val.texts)
            trainable.set_temperature(job.model, _temperature(val))
            trainable.calibrate_bias(job.model, val.images, val.texts)
            assert selection.start is not None
            gains = torch.cat([gains, after.by_group - before.by_group])
            resizing = before.by_group - selection.start.scores.by_group
            is_proven = _is_clear(gains, resizing) and after.score >= selection.start.scores.score
            log.info(
                f"Text head in closed form: validation mean recall {after.score:.4f}, {gains.mean():+.4f} in folds"
            )
            if is_proven:
                selection.offer(after, {"fitted": "text head"})
        return selection.choose(0) | {"metric": "mean_recall", "train_images": len(train.images)}


def _fitted(pairs: PairFeatures) -> tuple[Tensor, Tensor, Tensor] | None:
    """The texts' mean, the map that does best in folds, and what it gains there for each group."""
    if len(pairs.groups.unique()) < _FEWEST_GROUPS or not (
        pairs.images.isfinite().all() and pairs.texts.isfinite().all()
    ):
        return None
    folds = torch.from_numpy(folds_of(pairs.groups.numpy()))
    parts = [_moments(pairs, folds == fold) for fold in range(FOLDS)]

    def gains(fold: int) -> Iterator[Tensor]:
        own = pairs.of_images((folds == fold) & ((folds == fold).cumsum(0) <= _MOST_IN_A_FOLD))
        canonical = Canonical(Moments.joined(parts[:fold] + parts[fold + 1 :]))
        before = own.scored(own.images, own.texts).by_group
        for way in WAYS:
            texts = (own.texts - canonical.s_mean.float()) @ canonical.regression(*way).float().T
            yield own.scored(own.images, texts).by_group - before

    by_way = torch.cat([torch.stack(list(gains(fold))) for fold in range(FOLDS)], dim=1)
    best, canonical = int(by_way.mean(dim=1).argmax()), Canonical(Moments.joined(parts))
    return canonical.s_mean, canonical.regression(*WAYS[best]), by_way[best]


def _moments(pairs: PairFeatures, images: Tensor) -> Moments:
    moments = Moments(pairs.images.shape[1], pairs.texts.shape[1])
    for block in pairs.pairs[images[pairs.pairs[:, 0]]].split(_PAIRS_AT_ONCE):
        moments.add(pairs.images[block[:, 0]], pairs.texts[block[:, 1]])
    return moments


def _is_clear(gains: Tensor, resizing: Tensor) -> bool:
    """Whether the gains outweigh what a lower resolution has cost on the validation set, by more than chance."""
    variance = sum(part.var().nan_to_num().item() / len(part) for part in (gains, resizing))
    return (gains.mean() + resizing.mean()).item() > critical_t(len(WAYS), len(gains)) * math.sqrt(variance)


def _temperature(val: PairFeatures) -> float:
    """The one at which the contrastive loss is lowest."""
    image_of, text_of = val.pairs[:_PAIRS_AT_ONCE].T
    cosines = F.normalize(val.texts[text_of]) @ F.normalize(val.images).T
    return min(_TEMPERATURES, key=lambda temperature: F.cross_entropy(cosines / temperature, image_of).item())
