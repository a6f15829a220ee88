"""Estimates of what a model's image features keep and discard, for eval/information.json."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional as F

from vtssl.console import track
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.features import Features, finite_tensor, image_features, readable
from vtssl.evaluation.words import words_of
from vtssl.inference.embedder import Encoder
from vtssl.information import Estimate, conditional_entropy, mutual_information
from vtssl.information.collapse import Extent
from vtssl.information.rows import FEWEST_ROWS
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.network.towers.base import AT_ONCE
from vtssl.registry import KNOWN_PARTS, resolve
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.storage.runs import Result
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.tasks.augmentation.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.tasks.base import task_of

_FEWEST_OF_A_CLASS = 5
_WORDS = 500
_PIXEL_VALUES = 256


class Information(Evaluation):
    """It takes long, so only `vtssl information` and sweeps run it."""

    title = "What the features keep"
    on_request = True

    def applies(self, context: Context) -> bool:
        return True

    def run(self, context: Context) -> Result:
        estimator = InformationEstimator(context.config, context.held_out, context.processes)
        return estimator(context.model, context.image_tower) | {"split": context.run.split}


class InformationEstimator:
    """Estimates the information in any model's features, always on the same held-out pairs."""

    def __init__(self, config: Config, val: Records | None, processes: Processes) -> None:
        if not config.task.encodes_signal:
            raise InputError(
                f"Information is measured on pairs with a caption or a view, not on {config.data.pairs}. "
                "vtssl.information takes the features of any run."
            )
        records = task_of(config).select(val, processes.warn) if val else None
        if records is None or len(records) < FEWEST_ROWS:
            raise InputError(
                f"Measuring information takes {FEWEST_ROWS} validation pairs or more, and there are "
                f"{len(records or ())}. Name more with --data.val, or train with a higher data.val_share."
            )
        order = np.random.default_rng(stable_hash(config.seed, "information")).permutation(len(records))
        self._records = records.select(order < config.information.images)
        self._config, self._processes = config, processes

    def __call__(self, model: Model, cached: CachedTower | None = None) -> Result:
        (records, z, unreadable), s = encode_pairs(model, self._config, self._records, self._processes, cached)
        extent = Extent.of(z)
        if extent.collapsed:
            self._processes.warn(
                f"Z has collapsed: its effective rank is {extent.effective_rank:.1f} of {extent.width}, and its "
                f"spread {extent.spread:.2g}. If training did this, lower objective.inverse or train.lr."
            )
        result: Result = {"split": "val", "data": records.source, "images": len(z), "unreadable_images": unreadable}
        result |= {"signal": self._config.signal, "estimator": self._config.information.estimator}
        result |= {**extent._asdict(), "collapsed": extent.collapsed}
        for figures in track(self._estimates(records, z, s), "Estimating", None, show=self._processes.is_main):
            result |= figures
        return result

    def _estimates(self, records: Records, z: Tensor, s: Tensor) -> Iterator[Result]:
        yield self._against("s", z, s, self._config.information.estimator)
        labels = records.label_matrix(records.classes)
        known: Any = records.answered(records.multi_label) & labels.any()
        if known.sum() >= FEWEST_ROWS:
            against = self._against_sets if records.multi_label else self._against_classes
            yield against(z[known], labels[known]) | {"labelled_images": int(known.sum())}
        elif known.any():
            self._processes.warn(f"Only {known.sum()} images have a label, too few for I(Z;T) and H(Z|T).")
        for name, part in self._known_parts(records).items():
            left = conditional_entropy(part, z, seed=self._config.seed)
            ends = {"": left.unexplained, "_low": left.unexplained_high, "_high": left.unexplained_low}
            yield {f"readable/{name}{end}": 1 - share for end, share in ends.items()}

    def _known_parts(self, records: Records) -> dict[str, np.ndarray]:
        data = self._config.data
        readers = [code for mark, code in KNOWN_PARTS.items() if data.root and any(Path(data.root).glob(mark))]
        return resolve(readers[0])(data, records) if readers else {}

    def _against_classes(self, z: Tensor, labels: np.ndarray) -> Result:
        if (each := len(labels) / labels.any(axis=0).sum()) < _FEWEST_OF_A_CLASS:
            self._processes.warn(
                f"There are {each:.1f} images to a class, so figures that rest on classes will be far too low. "
                "Raise information.images, or name more with --data.val."
            )
        return self._against("t", z, labels.argmax(axis=1).astype(str), "classifier")

    def _against_sets(self, z: Tensor, labels: np.ndarray) -> Result:
        """For multi-label data, where H(T) cannot be counted. The sum of the labels' entropies is its ceiling."""
        result, shares = self._against("t", z, labels, self._config.information.estimator), labels.mean(axis=0)
        most = float(np.sum(special.entr(shares) + special.entr(1 - shares)))
        near = result["i_z_t_near_ceiling"] or result["i_z_t"] >= 0.9 * most
        return result | {"i_z_t_ceiling": min(most, result["i_z_t_ceiling"]), "i_z_t_near_ceiling": near}

    def _against(self, letter: str, z: Tensor, other: Any, estimator: str) -> Result:
        kept = mutual_information(z, other, estimator, seed=self._config.seed)
        left = conditional_entropy(z, other, seed=self._config.seed)
        shares = {"": left.unexplained, "_low": left.unexplained_low, "_high": left.unexplained_high}
        return {
            **_flat(f"i_z_{letter}", kept),
            **{f"unexplained_by_{letter}{end}": share for end, share in shares.items()},
            **_flat(f"h_z_given_{letter}", left),
        }


def _flat(name: str, estimate: Estimate) -> Result:
    values = asdict(estimate)
    details = ("low", "high", "bound", "ceiling", "near_ceiling")
    return {name: estimate.nats} | {f"{name}_{key}": values[key] for key in details}


def encode_pairs(
    model: Model, config: Config, records: Records, processes: Processes, cached: CachedTower | None = None
) -> tuple[Features, Tensor]:
    """Encodes one fixed pair for each image. A second pair would let a critic recognise the image."""
    if config.task.sides[1] == "text":
        features = image_features(model, cached, records, processes, config.data.max_bad_share)
        captions = [own[stable_hash(config.seed, image.name) % len(own)] for image, own, _ in features.records]
        return features, word_counts(captions)
    tower = model.needed_image_tower()
    side = min(tower.resize.size, math.isqrt(_PIXEL_VALUES // len(tower.mean)))
    encoder, rows = _views(model, config, records, side), range(len(records))
    found, both = readable(encoder, rows, records, processes, config.data.max_bad_share)
    z, s = finite_tensor(both, model).tensor_split([tower.width], dim=1)
    return Features(found, z, len(records) - len(found)), s


def word_counts(captions: Sequence[str]) -> Tensor:
    """How often each caption has each of the commonest words."""
    counted = [Counter(words_of(caption)) for caption in captions]
    words = [word for word, _ in Counter(word for own in counted for word in own).most_common(_WORDS)]
    return torch.tensor([[own[word] for word in words or [""]] for own in counted], dtype=torch.float32)


def _views(model: Model, config: Config, records: Records, side: int) -> Encoder:
    """Gives Z_X joined with the downscaled pixels of S. Both are augmented as in training, or X would be S."""
    tower, seed = model.needed_image_tower(), stable_hash(config.seed, "information")
    views = ViewAugmentation(config.augment, config.views, tower.resize.size)
    resized = ResizedImageCache(tower.resize.squared(views.source_size), config.data.reduced_decoding)
    draws = torch.rand(len(records), 2, DRAWS, generator=torch.Generator().manual_seed(seed))
    partners = task_of(config).partners(records)

    def prepare(row: int) -> Any:
        x = resized(records.image(row))
        return torch.stack([x, x if partners[row] == row else resized(records.image(partners[row]))]), draws[row]

    def encode(prepared: list[Any]) -> np.ndarray:
        pixels, numbers = map(torch.stack, zip(*prepared, strict=True))
        x, s = (views(ViewInputs(pixels[:, view].to(model.device), numbers[:, view])) for view in range(2))
        reduced = F.adaptive_avg_pool2d(tower.levels(s), side).flatten(1)
        with model.inferring():
            return torch.cat([tower(x), reduced], dim=1).float().cpu().numpy()

    return Encoder(prepare, encode, AT_ONCE["image"], tower.keep_pace)
