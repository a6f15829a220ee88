"""Which of a run's stored results are still true: those of its present weights, on images that have not changed."""

import json
from collections.abc import Mapping
from typing import Any

from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.evaluation.stored import other_results, source_of
from vtssl.formats.files import read_versioned
from vtssl.registry import EVALUATIONS, Needs
from vtssl.settings.sections import Source
from vtssl.storage.runs import Result, Run


class Sources:
    """The data that results were scored on, as it is now. Each source is read once."""

    def __init__(self, *just_read: Splits) -> None:
        self._read = {_key(splits.describe()): splits for splits in just_read}

    def have_changed(self, source: Mapping[str, Any] | None) -> bool:
        """`source` is what `Splits.describe` gave. Data that is gone, or behind a URL, has not changed."""
        if not source:
            return False
        new = Splits(Source(**source["settings"]), Needs(*source["needs"]), labels=True)
        splits = self._read.setdefault(_key(source), new)
        return any(_identity(splits, split) not in (None, then) for split, then in source["splits"].items())


def _key(source: Mapping[str, Any]) -> str:
    return json.dumps([source["settings"], source["needs"]], sort_keys=True)


def _identity(splits: Splits, split: str) -> str | None:
    try:
        return None if splits.is_remote(split) else splits.listed(split).identity()
    except InputError:
        return None


class CurrentResults:
    """The stored results that may be shown. `weights` is the identity of the run's model, or None if it has none."""

    def __init__(self, run: Run, weights: str | None, sources: Sources | None = None) -> None:
        self.run, self._weights, self._sources = run, weights, sources or Sources()
        stored = run.read_results()
        self.latest = {name: result for name, result in stored.items() if self._is_current(name, result)}
        self.outdated = len(stored) - len(self.latest)
        self.others = {n: [own for own in other_results(run, n) if self._is_current(n, own)] for n in EVALUATIONS}

    def of_kind(self, name: str) -> list[Result]:
        return [*filter(None, [self.latest.get(name)]), *self.others[name]]

    def read(self, name: str) -> Result:
        """Another file of eval/, or nothing."""
        stored = read_versioned(file) if (file := self.run.result(name)).exists() else {}
        return stored if stored and self._is_current(name, stored) else {}

    def _is_current(self, name: str, result: Result) -> bool:
        if is_unchecked(result):
            return result.get("step", 0) == (self.run.model_step() or 0)
        return result["weights"] == self._weights and not self._sources.have_changed(source_of(self.run, name, result))


def is_unchecked(result: Result) -> bool:
    """Before format 3, a result said neither which weights it was of, nor whether they had trained on its images."""
    return "weights" not in result
