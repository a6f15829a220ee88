"""Whether a command starts a new run in a folder, continues the run that is there, or is refused."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.formats.files import RUN_FORMAT, read_versioned, write_versioned
from vtssl.storage.runs import Run
from vtssl.settings.config import SCHEMA, Config
from vtssl.settings.layers import deciding_settings, preset_values, version_1_values
from vtssl.settings.schema import Layer
from vtssl.registry import TASKS, TOWERS
from vtssl.network.towers.hub import pinned
from vtssl.training.checkpoints import list_checkpoints, newest_whole_checkpoint


@dataclass(frozen=True)
class Launch:
    """What a run records beside its settings, in run.json."""

    steps: int
    processes: int
    precision: str
    data_fingerprint: str
    own_code: dict[str, Any] = field(default_factory=dict)
    preset: Layer | None = None
    """Every setting as the preset had it when the run started."""
    revisions: dict[str, str] = field(default_factory=dict)
    """NAME@COMMIT for each model that it took from the hub."""

    @classmethod
    def of(cls, run: Run) -> "Launch":
        return cls(**{key: value for key, value in read_versioned(run.description).items() if key != "format_version"})


@dataclass(frozen=True)
class Start:
    finished: bool = False
    checkpoint: Path | None = None


def check_folder(run: Run, config: Config, own_code: Mapping[str, Any]) -> Layer | None:
    """Refuses what can be told before any data is read. Returns the preset's values if the run has its own already."""
    run.check_free(config)
    if not _has_started(run):
        _refuse_unused_towers(config)
        return None
    earlier = Launch.of(run)
    _refuse(run, _differences(earlier.own_code, own_code), "Pass vtssl.pretrain what that run had")
    stored = earlier.preset or version_1_values(run.read_config().preset)
    return stored if stored["preset"] == config.preset else None


def stored_launch(run: Run) -> Launch | None:
    return Launch.of(run) if _has_started(run) else None


def find_start(run: Run, config: Config, launch: Launch) -> Start:
    if not _has_started(run):
        return Start()
    before, earlier, saved_step = run.read_config(), Launch.of(run), run.model_step()
    differences = _differences(deciding_settings(before), deciding_settings(config))
    if not differences and launch.data_fingerprint != earlier.data_fingerprint:
        differences.append("the training data: its images, texts or labels have changed, or the share that is used")
    if not differences and launch.steps < earlier.steps:
        differences.append(f"train.epochs or train.steps: {earlier.steps} steps there, only {launch.steps} now")
    how = f"--config {run.config} --out {run.path}"
    if earlier.own_code:
        how = f"vtssl.Config.load({str(run.config)!r}, {{'out': {str(run.path)!r}}}) and the data that it had"
    _refuse(run, differences, f"Continue that run with {how}")
    if saved_step == launch.steps or is_out_of_patience(run, config):
        return Start(finished=True)
    checkpoint = newest_whole_checkpoint(run)
    if checkpoint is None and saved_step:
        raise InputError(f"The run in {run.path} has no checkpoint left to continue from. Use another --out.")
    if checkpoint is not None:
        old, new = _rounding(before, earlier), _rounding(config, launch)
        for what in (what for what in old if old[what] != new[what]):
            log.warning(f"{what} was {old[what]} and is now {new[what]}. The batches stay; rounding may differ.")
        if launch.steps > earlier.steps:
            log.info(f"Extending the run from {earlier.steps} to {launch.steps} steps, on the longer run's schedule.")
    return Start(checkpoint=checkpoint)


def loaded_revisions(config: Config) -> dict[str, str]:
    """Once this process has loaded the starting model."""
    towers = [tower.name for tower in config.towers.values() if tower.pretrained]
    names = filter(None, [*([config.init] if config.init else towers), config.decoder.name])
    return {name: pinned(name) for name in names if pinned(name) != name}


def record_launch(run: Run, config: Config, launch: Launch) -> None:
    write_versioned(run.description, asdict(launch), RUN_FORMAT)
    run.write_config(config)


def is_out_of_patience(run: Run, config: Config) -> bool:
    return config.train.patience is not None and run.read_kept().get("since_best", 0) >= config.train.patience


def _has_started(run: Run) -> bool:
    # Starting weights that only stand in for the model do not count, so a first step that failed can be tried anew.
    return run.description.exists() and bool(
        run.model_step() or run.is_finished or list_checkpoints(run) or run.read_metrics()
    )


def _refuse_unused_towers(config: Config) -> None:
    """Only for new runs: earlier releases ignored such a setting, and their runs must still resume."""
    preset, defaults, values = preset_values(config.preset), Config().flat(), config.flat()
    for side in TOWERS.keys() - config.towers.keys():
        if values[key := f"{side}.name"] not in (preset[key], defaults[key]):
            others = dict.fromkeys(f"--config {task.preset}" for task in TASKS.values() if task.sides == (side,))
            raise InputError(
                f"{key} is set, but data.pairs {config.data.pairs} has no {side} tower. "
                f"Unset it, or train that tower with {' or '.join(others)}."
            )


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    values = {key: (old.get(key, "absent"), new.get(key, "absent")) for key in {**old, **new}}
    return [f"{key}: {there} there, {now} now" for key, (there, now) in values.items() if there != now]


def _refuse(run: Run, differences: list[str], remedy: str) -> None:
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(f"{run.path} holds another run:{listed}\n{remedy}, or choose another --out.")


def _rounding(config: Config, launch: Launch) -> dict[str, Any]:
    """What may change on resuming, at the price of other rounding."""
    values = {key: value for key, value in config.flat().items() if SCHEMA.rules[key].resume == "warns"}
    return values | {"train.precision": launch.precision, "The number of processes": launch.processes}
