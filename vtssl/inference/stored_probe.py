"""The linear probe as a run keeps it, so that it can classify new inputs."""

import json
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from vtssl.errors import InputError, first_line
from vtssl.formats.files import FORMAT_VERSION, atomic, check_ours, parse_versioned


class OutdatedProbe(InputError):
    """The probe was fitted to other weights."""


class Limits(NamedTuple):
    """A layer that scores each of some exclusive classes alone, since a softmax cannot say that none or two fit."""

    weight: np.ndarray
    bias: np.ndarray
    thresholds: np.ndarray
    """The score from which each class fits."""
    floor: np.ndarray
    """One number. An image whose best score is lower is of no class."""

    @classmethod
    def unknown(cls, classes: int, width: int) -> Self:
        weight, zeros = np.zeros((classes, width), np.float32), np.zeros(classes, np.float32)
        return cls(weight, zeros, zeros.copy(), np.full(1, -np.inf, np.float32))

    def scores(self, z: np.ndarray) -> np.ndarray:
        return _unit(z) @ self.weight.T + self.bias

    def of_classes(self, columns: list[int]) -> Self:
        return self._replace(weight=self.weight[columns], bias=self.bias[columns], thresholds=self.thresholds[columns])


class StoredProbe(NamedTuple):
    """Its logits are `features @ weight.T + bias`. `exclusive` classes share a softmax, and others have a sigmoid."""

    weight: np.ndarray
    bias: np.ndarray
    classes: list[str]
    exclusive: bool
    modality: str
    weights: str | None = None
    """The identity of the model that it was fitted to. Probes from before format 3 lack this and what follows."""
    fitted_on: dict[str, Any] | None = None
    """What `Splits.describe` gave for the labelled examples."""
    settings: dict[str, Any] | None = None
    """What fits it again."""
    unit: bool = False
    """Whether it takes the features at unit length."""
    limits: Limits | None = None

    def logits(self, z: np.ndarray) -> np.ndarray:
        return (_unit(z) if self.unit else z) @ self.weight.T + self.bias

    def probabilities(self, z: np.ndarray) -> np.ndarray:
        from scipy.special import expit, softmax  # A search should not wait for it.

        logits = self.logits(z)
        return softmax(logits, axis=1) if self.exclusive else expit(logits)

    def write(self, path: Path) -> None:
        check_ours(path, "format_version")
        about = {"format_version": FORMAT_VERSION} | {key: getattr(self, key) for key in self._fields[2:-1]}
        with atomic(path) as partial:
            tensors = {"weight": np.ascontiguousarray(self.weight), "bias": self.bias}
            tensors |= {f"limits.{name}": own for name, own in self.limits._asdict().items()} if self.limits else {}
            safetensors.numpy.save_file(tensors, partial, {"probe": json.dumps(about)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                about = parse_versioned(file.metadata()["probe"].encode(), path)
                known = {key: about[key] for key in cls._fields if key in about}
                if "limits.floor" in file.keys():  # noqa: SIM118
                    known["limits"] = Limits(*(file.get_tensor(f"limits.{name}") for name in Limits._fields))
                return cls(file.get_tensor("weight"), file.get_tensor("bias"), **known)
        except (safetensors.SafetensorError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({first_line(error)}). `vtssl linear-eval` fits it again.") from None


def _unit(z: np.ndarray) -> np.ndarray:
    return z / np.linalg.norm(z, axis=-1, keepdims=True).clip(1e-12)
