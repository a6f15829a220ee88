"""A user's arrays as checked rows, in a form that no scale or tail can upset."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from vtssl.errors import InputError, first_line

FEWEST_ROWS = 100
_MOST_CELLS = 2**28


class RowSplit(NamedTuple):
    """The rows that fit a network, those that stop it, and those that score it."""

    fit: Tensor
    stop: Tensor
    score: Tensor

    @classmethod
    def of(cls, rows: int) -> Self:
        fifth = rows // 5
        return cls(*torch.randperm(rows).split([rows - 2 * fifth, fifth, fifth]))


def checked(**named: Any) -> list[np.ndarray]:
    arrays = {name: _array(name, values) for name, values in named.items()}
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        counts = " and ".join(f"{name} has {len(array)} rows" for name, array in arrays.items())
        raise InputError(f"{counts}. A row of one must belong to the same row of the other.")
    if min(lengths) < FEWEST_ROWS:
        raise InputError(f"{min(lengths)} rows are too few to fit, stop and score an estimate. Give {FEWEST_ROWS}.")
    return list(arrays.values())


def is_labels(array: np.ndarray) -> bool:
    """Whether an array is class labels: one string, boolean or often repeated integer a row."""
    if array.ndim == 1 and array.dtype.kind in "iu":
        return len(np.unique(array)) <= len(array) // 3
    return array.ndim == 1 and array.dtype.kind != "f"


def class_numbers(labels: np.ndarray) -> Tensor:
    return torch.from_numpy(np.unique(labels, return_inverse=True)[1])


def normal_scores(array: np.ndarray) -> Tensor:
    """Each column's ranks as the quantiles of a Gaussian, which loses no information. Labels get a column each."""
    if is_labels(array):
        numbers = class_numbers(array)
        classes = torch.arange(int(numbers.max()) + 1)
        array = (numbers[:, None] == classes if len(classes) * len(array) <= _MOST_CELLS else numbers).numpy()
    columns = array.reshape(len(array), -1).T
    scores = np.empty(columns.shape[::-1], dtype=np.float32)
    for index, column in enumerate(columns):
        scores[:, index] = special.ndtri((stats.rankdata(column) - 0.5) / len(column))
    return torch.from_numpy(scores - scores.mean(axis=0))


def _array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        array = np.asarray(values)
        # NumPy would turn a NaN among strings into the class "nan".
        if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
            array = np.asarray(values, dtype=object)
        # pandas holds strings, and tables of mixed columns, as objects.
        if array.dtype == object:
            array = np.asarray(array.tolist(), dtype=str if all(isinstance(v, str) for v in array.flat) else float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is neither numbers nor labels, or lacks some ({first_line(error)}).") from None
    if array.ndim == 0 or 0 in array.shape[1:]:
        raise InputError(f"{name} has the shape {array.shape}, but needs a row for each sample.")
    if array.ndim > 1 and array.size == len(array):
        array = array.reshape(-1)
    if array.dtype.kind not in ("biufUS" if array.ndim == 1 else "biuf"):
        raise InputError(f"{name} holds {array.dtype}, but must be real numbers, or one label a row.")
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        row = np.argwhere(~finite)[0, 0]
        raise InputError(f"{name} has NaN or an infinity in row {row}. Leave such rows out of both arrays.")
    return array
