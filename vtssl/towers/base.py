"""What all towers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from vtssl.errors import InputError, first_line


class Tower(nn.Module, ABC):
    """A backbone and its pooling: inputs in, one row of `width` features out for each."""

    backbone: Any
    width: int
    frozen = False

    @abstractmethod
    def example(self) -> Any:
        """Two rows of input."""

    @abstractmethod
    def describe(self, folder: Path) -> dict[str, Any]:
        """What `restore` needs to rebuild the tower without its weights. Files go in `folder`."""

    def freeze(self) -> None:
        self.frozen = True
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)

    def _measure(self) -> None:
        # Attributes such as timm's num_features are not always the pooled width.
        with torch.no_grad():
            _, self.width = self.eval()(self.example()).shape


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """An option that is set to null takes back what a preset set."""
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def explained(key: str, name: str, remedy: str) -> Iterator[None]:
    """timm, transformers and the hub raise many types for a model that they cannot give."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if _hub_is_unreachable(error):
            raise InputError(
                f"{key} is {name}, which is not on this machine, and the Hugging Face hub cannot be reached. "
                "Connect once to download it, name a local folder, or train from scratch with --config coco-scratch."
            ) from None
        raise InputError(f"{key} is {name}, which cannot be built: {first_line(error)}. {remedy}") from None


def _hub_is_unreachable(error: BaseException | None) -> bool:
    names = set()
    while error is not None:
        names.add(type(error).__name__)
        error = error.__cause__ or error.__context__
    return "LocalEntryNotFoundError" in names and "HfHubHTTPError" not in names
