"""The run folder: its paths, its format version, and writes that are whole or absent."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from vtssl.config import SCHEMA, Config
from vtssl.errors import InputError

FORMAT_VERSION = 1

Result = dict[str, Any]

MODEL_DESCRIPTION = "model.json"
EVALUATIONS = ("linear", "retrieval", "zero_shot", "neighbours", "finetuned", "pretext", "blanks", "lean")
INFORMATION = "information"
RESULTS = (*EVALUATIONS, INFORMATION)
EXAMPLES = "examples"
# A run of no steps in this folder of another is its baseline in the report.
UNTRAINED = "untrained"


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def description(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def information(self) -> Path:
        return self.path / "information.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def cache(self, config: Config) -> Path:
        return Path(config.data.cache or self.path / "cache")

    def read_results(self) -> dict[str, dict[str, Any]]:
        return {name: read_versioned(self.result(name)) for name in RESULTS if self.result(name).exists()}

    def result(self, name: str) -> Path:
        return self.path / "eval" / f"{name}.json"

    def set_results_aside(self) -> None:
        """Moves the results of model/ into a folder named for its step, before another model replaces it."""
        if (step := self.model_step()) is not None:
            self.move_results((*RESULTS, EXAMPLES), f"step-{step:08d}")

    def move_results(self, names: Iterable[str], folder: str) -> None:
        """Into a folder of eval/, together with the report that shows them."""
        files = [file for file in map(self.result, names) if file.exists()]
        for file in filter(Path.exists, [*files, self.report] if files else []):
            (aside := self.path / "eval" / folder).mkdir(exist_ok=True)
            file.replace(aside / file.name)

    def model_step(self) -> int | None:
        """The step at which model/ was saved, or None if there is no model yet."""
        file = self.model / MODEL_DESCRIPTION
        return read_versioned(file)["step"] if file.exists() else None

    def read_config(self) -> Config:
        if not (self.description.exists() and self.config.exists()):
            raise self.missing()
        read_versioned(self.description)
        # Not on top of its preset: the file is complete, and presets may change between releases.
        return SCHEMA.instantiate(SCHEMA.read_file(self.config))

    def missing(self) -> InputError:
        return InputError(f"There is no run in {self.path}. Name the folder that `vtssl pretrain` wrote, or train one.")

    def write_config(self, config: Config) -> None:
        with atomic(self.config) as partial:
            partial.write_text(yaml.safe_dump(asdict(config), sort_keys=False), encoding="utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_rows(self.metrics)


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The lines of a log, up to one that a crash left unfinished."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only if the block ends well. Nothing is overwritten."""
    path = path.expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} is not an empty folder. Choose another --out.")
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def sync(file: Path) -> None:
    """Without this a power cut can leave a renamed file empty."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(values, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_versioned(path: Path, values: Mapping[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **values})


class NewerFormat(InputError):
    """Not damage: nothing may fall back from it or clear it away."""


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        return parse_versioned(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path} is missing or damaged ({error.strerror}). Restore it from a copy.") from None


def parse_versioned(content: bytes, path: object) -> dict[str, Any]:
    try:
        values: dict[str, Any] = json.loads(content)
        newer = values["format_version"] > FORMAT_VERSION
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if newer:
        raise NewerFormat(
            f"{path} has format {values['format_version']}, and this vtssl reads up to {FORMAT_VERSION}. Upgrade vtssl."
        )
    return values
