"""The run folder: the path of everything in it, and its stored settings and results."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import yaml

from vtssl.errors import InputError, unknown
from vtssl.formats import upgrade
from vtssl.formats.csv_files import BOM
from vtssl.formats.files import RUN_FORMAT, atomic, check_ours, not_ours, read_rows, read_versioned, write_versioned
from vtssl.registry import EVALUATIONS
from vtssl.settings.config import SCHEMA, Config, is_weights_file
from vtssl.settings.schema import Layer, reading

Result = dict[str, Any]

MODEL_DESCRIPTION = "model.json"
INFORMATION = "information"
EXAMPLES = "examples"
QUERY_COLUMNS = ("caption", "image", "rank", "start_rank", "found_first", "found_first_caption")
QUERIES_MARK = BOM + ",".join(QUERY_COLUMNS)
_KEPT = "kept.json"
# The splits that can be scored, each with the word for it in a sentence.
SPLITS = {"val": "validation", "test": "test"}

# What marks the folder of a model from transformers, open_clip, sentence-transformers or peft, or of open_clip's logs.
_PUBLISHED = ("config.json", "open_clip_config.json", "modules.json", "adapter_config.json", "params.txt")

# Every name that some command may write in a run folder.
_WRITTEN = "run.json config.yaml metrics.jsonl information.jsonl checkpoints model .partial cache eval report.html"
_WRITTEN += " tensorboard wandb wandb-id.txt .evaluation.lock"
_NOT_TERMS = "step epoch loss lr gradient_norm skipped temperature pairs_per_second data_seconds"


def is_term(key: str) -> bool:
    """Whether a key of metrics.jsonl is a term of the loss."""
    return key not in _NOT_TERMS.split() and not key.startswith("val_")


def read_kept(folder: Path, step: int | None) -> dict[str, Any]:
    """The record in a model's folder, unless it is of another step than the weights are."""
    kept = read_versioned(file) if (file := folder / _KEPT).exists() else {}
    return kept if kept.get("taken") == step else {}


def chose_start(kept: dict[str, Any]) -> bool:
    return "start" in kept and not (kept["step"] or "fitted" in kept)


class Results(dict[str, Any]):
    """A dictionary that answers a mistyped key with the nearest one. It is pickled and dumped as a plain one."""

    def __missing__(self, key: str) -> Any:
        raise unknown("There is no result", key, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


for _dumper in (yaml.Dumper, yaml.SafeDumper):
    _dumper.add_representer(Results, yaml.SafeDumper.represent_dict)


@dataclass(frozen=True)
class Launch:
    """What a run records beside its settings, in run.json."""

    steps: int
    processes: int
    precision: str
    data_fingerprint: str
    own_code: dict[str, Any] = field(default_factory=dict)
    preset: Layer | None = None
    """Every setting as the preset, the starting model and the data had it when the run started."""
    set_by: dict[str, str] = field(default_factory=dict)
    stages: list[dict[str, Any]] = field(default_factory=list)
    revisions: dict[str, str] = field(default_factory=dict)
    """NAME@COMMIT for each model that it took from the hub."""
    wrong_pairs: list[str] = field(default_factory=list)
    """The keys of the pairs that it found to be wrong, and trains without."""
    reading_may_differ: bool = False
    """Whether the same files may now give another training set than the one that it has trained on."""
    data_changed: bool = False
    """Whether they did, so that what it trained on before then cannot be known."""

    @property
    def has_learned(self) -> bool:
        """Whether the run goes beyond its start, which fitted heads are a part of."""
        return bool(self.steps) or any(
            stage["name"] not in ("fit_heads", "fit_student", "train") for stage in self.stages
        )


class Run:
    """A run's folder. It need not exist yet. Its results and its report are those of `split`, and go to `out`."""

    def __init__(self, path: Path, split: str = "val", out: Path | None = None) -> None:
        self.out = out or path
        self.path, self.description, self.config = path, path / "run.json", path / "config.yaml"
        self.metrics, self.information = path / "metrics.jsonl", path / "information.jsonl"
        self.checkpoints, self.model = path / "checkpoints", path / "model"
        self.split, self._subfolder = split, "" if split == "val" else split
        self.results, self.probe = self.out / "eval" / self._subfolder, self.out / "eval" / "probe.safetensors"
        self.report = (self.out if split == "val" else self.results) / "report.html"
        self.other_data, self.resamples = self.results / "other-data", self.results / "resamples"
        self.sources, self.queries = self.results / "sources", self.results / "queries.csv"

    @classmethod
    def at(cls, path: str | os.PathLike[str], split: str = "val", out: str | os.PathLike[str] | None = None) -> "Run":
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A run is given by the path of its folder, not by a {type(path).__name__}.")
        if not isinstance(split, str) or split not in SPLITS:
            raise InputError(f"split is {split!r}, but must be {' or '.join(SPLITS)}.")
        return cls(Path(path).expanduser(), split, None if out is None else Path(out).expanduser())

    @property
    def untrained(self) -> "Run":
        """The starting weights, as a run of no steps."""
        return Run(self.path / "untrained", self.split, self.out / "untrained")

    def published(self) -> str | None:
        """The name or folder of the model that this path stands for, if the path holds no weights of a run."""
        if self.description.exists():
            # `vtssl evaluate MODEL` makes a run of no steps, which holds results but no copy of the weights.
            init, launch = self.read_config().init, self.read_launch()
            return None if launch.has_learned or not init else launch.revisions.get(init, init)
        name = self.path.as_posix()
        if any((self.path / file).is_file() for file in _PUBLISHED) or is_weights_file(self.path):
            return name
        if re.match("hf[-_]hub:.|local-dir:.", name) and not self.path.exists():
            return name
        is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name)
        among_runs = is_name and (self.path.parts[0] == "runs" or any(self.path.parent.glob("*/run.json")))
        return name if is_name and not among_runs and not self.path.exists() else None

    def cache(self, config: Config) -> Path:
        return Path(config.data.cache or self.out / "cache")

    def check_free(self, config: Config) -> None:
        """Refuses a folder that holds no run, but something that a run would write over."""
        check_ours(self.description, '"data_fingerprint"')
        for name in [] if self.description.exists() else _WRITTEN.split():
            if os.path.lexists(self.path / name) and not (name == "cache" and config.data.cache):
                raise not_ours(self.path / name)
        if self.untrained.path.exists() and not self.description.exists():
            self.untrained.check_free(config)
            if self.untrained.description.exists() and read_versioned(self.untrained.description)["steps"]:
                raise not_ours(self.untrained.path)

    def read_results(self) -> dict[str, dict[str, Any]]:
        return {name: read_versioned(self.result(name)) for name in EVALUATIONS if self.result(name).exists()}

    def result(self, name: str) -> Path:
        return self.results / f"{name}.json"

    def own_queries(self) -> list[Path]:
        """queries.csv, unless there is none or it is the user's."""
        try:
            check_ours(self.queries, QUERIES_MARK)
        except InputError:
            return []
        return [self.queries] if self.queries.exists() else []

    def set_results_aside(self) -> None:
        """Moves the results of model/ into a folder named for its step, before another model replaces it."""
        folder = f"step-{self.model_step() or 0:08d}"
        for run in (Run(self.path, split) for split in SPLITS):
            probe = [run.probe] if run.split == "val" else []
            run.move_results((*EVALUATIONS, EXAMPLES), folder, *probe, run.other_data, run.resamples, run.sources)

    def move_results(self, names: Iterable[str], folder: str, *others: Path) -> None:
        """Moves results into a subfolder of eval/, together with the report and the queries that show them."""
        files = [file for file in map(self.result, names) if file.exists()]
        files += self.own_queries() if self.result("retrieval") in files else []
        for file in filter(Path.exists, [*files, self.report, *others] if files else []):
            (aside := self.out / "eval" / folder / self._subfolder).mkdir(parents=True, exist_ok=True)
            shutil.rmtree(aside / file.name, ignore_errors=True)  # A folder cannot replace one that has files.
            file.replace(aside / file.name)

    def model_step(self) -> int | None:
        """The step at which model/ was saved, or None if there is no model yet."""
        file = self.model / MODEL_DESCRIPTION
        return read_versioned(file)["step"] if file.exists() else None

    @property
    def is_finished(self) -> bool:
        """Whether model/ is the result of the run, and not what it had before it was stopped or extended."""
        if kept := self.read_kept():
            return kept.get("finished", True)
        return self.model_step() == read_versioned(self.description)["steps"]

    def read_kept(self) -> dict[str, Any]:
        """How validation chose the weights in model/ or ended the run early. Empty if it did neither."""
        return read_kept(self.model, self.model_step())

    def write_kept(self, kept: dict[str, Any]) -> None:
        write_versioned(self.model / _KEPT, kept)

    def drop_kept(self) -> None:
        (self.model / _KEPT).unlink(missing_ok=True)

    def read_config(self) -> Config:
        if not (self.description.exists() and self.config.exists()):
            raise self.missing()
        read_versioned(self.description)
        # Not on top of its preset: the file is complete, and presets may change between releases.
        return SCHEMA.instantiate(SCHEMA.read_file(self.config, upgrade.settings))

    def read_launch(self) -> Launch:
        stored = read_versioned(self.description)
        with reading(self.config) as values:
            current = upgrade.launch(stored, SCHEMA.flatten(values or {}))
        return Launch(**{key: value for key, value in current.items() if key != "format_version"})

    def missing(self) -> InputError:
        return InputError(f"There is no run in {self.path}. Name the folder that `vtssl pretrain` wrote, or train one.")

    def record(self, config: Config, launch: Launch) -> None:
        write_versioned(self.description, asdict(launch), RUN_FORMAT)
        with atomic(self.config) as partial:
            partial.write_text(yaml.safe_dump(config.nested(), sort_keys=False), encoding="utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        return read_rows(self.metrics)
