"""What a user hands to `vtssl.pretrain` beside the settings. A run cannot store it, so it records what it was."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vtssl.errors import InputError
from vtssl.registry import TERMS
from vtssl.settings.config import Config
from vtssl.storage.runs import is_term
from vtssl.tasks.augmentation.transform import Transform
from vtssl.tasks.terms.user import Term

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class OwnCode:
    datasets: Mapping[str, Any]
    """Those of dataset and val_dataset that were given."""
    transform: Transform | None
    terms: Mapping[str, Term]
    callbacks: Sequence[Callback]

    def check(self, config: Config) -> None:
        if not isinstance(self.terms, Mapping) or not all(isinstance(term, Term) for term in self.terms.values()):
            raise InputError('terms must map names to terms, as in terms={"mine": vtssl.Term(loss)}.')
        for name in self.terms:
            if not (isinstance(name, str) and name.strip() and "." not in name and is_term(name)) or name in TERMS:
                raise InputError(f"A term cannot be named {name!r}: names have no dot, and vtssl's own are taken.")
        if self.terms and not config.task.encodes_signal:
            raise InputError(f"terms compare two encoded sides, and data.pairs {config.data.pairs} has only one.")
        if not config.weights and not any(term.weight for term in self.terms.values()):
            raise InputError("Every term is off. Give objective.contrastive a weight above 0.")
        if self.transform is not None and not (callable(self.transform) and config.task.needs.images):
            raise InputError("transform must be a function of a PIL image, and needs a task that reads images.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise InputError("callbacks must be a list of functions, as in callbacks=[print].")

    def describe(self) -> dict[str, Any]:
        """What run.json records, by the names that messages use."""
        given = [*self.datasets, *(["transform"] if self.transform is not None else [])]
        return dict.fromkeys(given, "given") | {f"terms[{name!r}]": t.describe() for name, t in self.terms.items()}


def given_datasets(config: Config, dataset: Any, val_dataset: Any) -> dict[str, Any]:
    """The data sets that were given, unless the settings name files for the same split."""
    for name, rows, key in (("dataset", dataset, "train"), ("val_dataset", val_dataset, "val")):
        if rows is not None and getattr(config.data, key) is not None:
            raise InputError(f"Both {name} and data.{key} are given. Leave one out.")
    return {name: rows for name, rows in (("dataset", dataset), ("val_dataset", val_dataset)) if rows is not None}
