"""Estimates of what a model's image features keep and discard, for eval/information.json."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special
from torch import Tensor

from vtssl.console import track
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.encoded_pairs import encode_pairs
from vtssl.information import Estimate, conditional_entropy, mutual_information
from vtssl.information.collapse import Extent
from vtssl.information.rows import FEWEST_ROWS
from vtssl.network.cached import CachedTower
from vtssl.network.model import Model
from vtssl.registry import KNOWN_PARTS, resolve
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.storage.runs import Result
from vtssl.tasks.base import task_of

_FEWEST_OF_A_CLASS = 5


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
