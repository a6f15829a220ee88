"""What a model's Z_X keeps and what it discards: the figures of eval/information.json."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from vtssl.config import Config
from vtssl.console import track
from vtssl.data.records import Records
from vtssl.data.scenes import read_parts
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.evaluation.signals import encode_pairs
from vtssl.information import Estimate, conditional_entropy, mutual_information
from vtssl.information.collapse import Extent
from vtssl.information.rows import FEWEST_ROWS
from vtssl.model import Model
from vtssl.seeds import stable_hash
from vtssl.tasks import PAIRS

Result = dict[str, Any]


class Gauge:
    """Measures any weights on the same held-out pairs. Every process computes every figure, so that none waits."""

    def __init__(self, config: Config, val: Records | None, processes: Processes) -> None:
        if config.data.pairing.has_target:
            raise InputError(
                f"Information is measured on pairs with a caption or a view, not on {config.data.pairs}. "
                "vtssl.information takes the features of any run."
            )
        records = PAIRS[config.data.pairs].usable(val, processes.warn) if val else None
        if records is None or len(records) < FEWEST_ROWS:
            raise InputError(
                f"Measuring information takes {FEWEST_ROWS} validation pairs or more, and there are "
                f"{len(records or ())}. Name more with --data.val, or train with a higher data.val_share."
            )
        order = np.random.default_rng(stable_hash(config.seed, "information")).permutation(len(records))
        self._records = records.select(order < config.information.images)
        self._config, self._processes = config, processes

    def __call__(self, model: Model) -> Result:
        (records, z, unreadable), s = encode_pairs(model, self._config, self._records, self._processes)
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
        # Among several labels, none is an answer too. Where each image has one, none means unknown.
        known: Any = labels.any(axis=1) | (records.multi_label and labels.any())
        if known.sum() >= FEWEST_ROWS:
            t = labels[known] if records.multi_label else labels[known].argmax(axis=1)
            # The classifier's bound needs H(T), which cannot be counted for sets of labels.
            estimator = self._config.information.estimator if records.multi_label else "classifier"
            yield self._against("t", z[known], t, estimator) | {"labelled_images": int(known.sum())}
        elif known.any():
            self._processes.warn(f"Only {known.sum()} images have a label, too few for I(Z;T) and H(Z|T).")
        for name, part in read_parts(self._config.data, records).items():
            left = conditional_entropy(part, z, seed=self._config.seed)
            ends = {"": left.unexplained, "_low": left.unexplained_high, "_high": left.unexplained_low}
            yield {f"readable/{name}{end}": 1 - share for end, share in ends.items()}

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
