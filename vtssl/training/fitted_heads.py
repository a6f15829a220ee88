"""`head.start fitted`: linear heads in closed form, from one pass over the training pairs."""

import math
from collections.abc import Iterator
from contextlib import closing

import torch
from torch import Tensor, nn

from vtssl.console import log, track
from vtssl.runtime.distributed import Processes
from vtssl.errors import InputError
from vtssl.network.heads.canonical import Canonical, Directions, Moments
from vtssl.network.model import Model
from vtssl.training.pipeline import BatchPipeline
from vtssl.training.recall import Recall

# The first of each is used when there is no validation set, and wins a tie.
RIDGES = (1.0, 0.03, 0.1, 0.3, 3.0)
POWERS = (1.0, 0.5, 2.0)
# More would not change the covariances of a few thousand features, and would delay training.
MOST_IMAGES = 100_000
# The size of the rows that the fit leaves over. At zero they would never get a gradient.
_SPARE = 0.01


def fit_heads(model: Model, data: BatchPipeline, recall: Recall | None, processes: Processes, at_once: int) -> None:
    """Sets the text map and the heads. `data` gives whole images, and `recall` chooses the ridge and the power."""
    canonical = Canonical(_moments(model, data, processes, at_once))
    features = recall and recall.features()
    best = -math.inf
    for ridge in RIDGES if features else RIDGES[:1]:
        found = canonical.directions(ridge, model.head_settings.dim)
        for power in POWERS if features else POWERS[:1]:
            score = 0.0
            if features:
                weights = found.correlations[:, None] ** power
                x, s = features.images.double(), features.texts.double() - canonical.s_mean
                score = features.scored(x @ (weights * found.x).T, s @ (weights * found.s).T).score
            if score > best:
                best, chosen = score, (found, power, ridge)
    _set_heads(model, canonical, *chosen[:2])
    for weight in model.parameters():
        processes.copy_from_main(weight.data)  # A decomposition may round differently on another machine.
    if processes.is_main:
        log.info(f"Fitted the heads with a ridge of {chosen[2]:g}, and correlations to the power of {chosen[1]:g}.")


def _moments(model: Model, data: BatchPipeline, processes: Processes, at_once: int) -> Moments:
    images, texts = model.needed_image_tower(), model.needed_text_tower()
    moments = Moments(images.width, texts.width)
    steps = math.ceil(min(data.sampler.epoch_size, MOST_IMAGES) / data.sampler.batch_size)
    with closing(data.batches(range(steps))) as batches:
        for batch, _ in track(batches, "Fitting the heads", steps, show=processes.is_main):
            count = math.ceil(len(batch.keys) / batch.pairs_per_x / at_once)
            for chunk in (batch.chunk(index, count) for index in range(count)):
                with model.inferring():
                    x, s = images.features(chunk.x), chunk.encode_signal(texts.features)
                moments.add(x.repeat_interleave(chunk.pairs_per_x, dim=0), s)
    if processes.count > 1:  # Not every device has float64.
        moments.combine(lambda sums: processes.sum(sums.to(model.device)).cpu())
    if not all(part.isfinite().all() for part in moments.read()):
        raise InputError("The towers give features that are not finite, so no heads can be fitted to them.")
    return moments


@torch.no_grad()
def _set_heads(model: Model, canonical: Canonical, found: Directions, power: float) -> None:
    """The text map predicts the image's features from the text's, so that one head can serve both sides."""
    text_map, rows = model.text_map, len(found.correlations)
    assert isinstance(text_map, nn.Linear)
    predict = found.x_inverse @ found.s
    scale = _scale(text_map.weight, predict)
    text_map.weight.copy_(scale * predict)
    text_map.bias.copy_(scale * (canonical.x_mean - predict @ canonical.s_mean))
    fitted = found.correlations[:, None] ** power * found.x
    for weight in _head_weights(model):
        scale = _scale(weight, fitted)
        weight[rows:] *= _SPARE
        weight[:rows] = scale * fitted


def _head_weights(model: Model) -> Iterator[Tensor]:
    return (head.weight for head in (model.head, model.text_head) if isinstance(head, nn.Linear))


def _scale(random: Tensor, fitted: Tensor) -> float:
    """Cosines ignore the size of the weights, but Adam's steps are relative to it. So it stays as it was."""
    return random.norm().item() / max(fitted.norm().item(), 1e-30)
