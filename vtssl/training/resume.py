"""Whether a command starts a new run in a folder, continues the run that is there, or is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vtssl.console import log
from vtssl.data.records import Records, Warn
from vtssl.data.sources.earlier_splits import sampled_digests
from vtssl.errors import InputError
from vtssl.network.towers.hub import pinned
from vtssl.registry import TASKS, TOWERS
from vtssl.settings.config import SCHEMA, Config
from vtssl.settings.layers import preset_values
from vtssl.settings.plan import Plan
from vtssl.storage.runs import Launch, Run
from vtssl.training.checkpoints import list_checkpoints, newest_whole_checkpoint


class Start(NamedTuple):
    finished: bool = False
    checkpoint: Path | None = None


class Earlier(NamedTuple):
    """What a run that has started had when it was last launched."""

    config: Config
    launch: Launch

    def has_other_length(self, config: Config) -> bool:
        return len({(own.train.epochs, own.train.steps) for own in (config, self.config)}) > 1

    def steps_for(self, config: Config) -> int | None:
        """For a run that stored no stages. The same length means the same steps, even if the data reads differently."""
        return None if self.launch.stages or self.has_other_length(config) else self.launch.steps


def check_folder(run: Run, config: Config, own_code: Mapping[str, Any]) -> Earlier | None:
    """Refuses what can be told before any data is read."""
    run.check_free(config)
    if (earlier := _earlier(run)) is None:
        _refuse_unused_towers(config)
    else:
        _refuse(run, _differences(earlier.launch.own_code, own_code), "Pass vtssl.pretrain what that run had")
    return earlier


def stored_plan(run: Run, usual: Plan, fingerprint: str) -> Plan | None:
    """The stages that an earlier command chose for this run, even if it was stopped before its first step."""
    if not run.description.exists():
        return None
    earlier, config = Earlier(run.read_config(), run.read_launch()), usual.config
    if _earlier(run) is None:
        is_same = earlier.config.deciding() == config.deciding() and earlier.launch.data_fingerprint == fingerprint
        if not is_same or earlier.has_other_length(config) or earlier.config.train.minutes != config.train.minutes:
            return None
    # With train.minutes, more epochs only allow a longer plan.
    is_longer = earlier.has_other_length(config) and not config.train.minutes
    return usual.continuing(earlier.launch.stages, is_longer) if earlier.launch.stages else None


def has_more_time(earlier: Earlier | None, config: Config) -> bool:
    if not (earlier and config.train.minutes):
        return False
    return config.train.minutes > (earlier.config.train.minutes or 0) or earlier.has_other_length(config)


def find_start(run: Run, config: Config, launch: Launch, is_locked: bool = True) -> Start:
    """Only once the folder `is_locked` are damaged checkpoints set aside."""
    if (earlier := _earlier(run)) is None:
        return Start()
    _refuse_changes(run, earlier, config, launch)
    is_at_end = (saved_step := run.model_step()) == launch.steps and run.is_finished
    if not has_more_time(earlier, config) if is_at_end else is_out_of_patience(run, config):
        return Start(finished=True)
    checkpoint = newest_whole_checkpoint(run, is_locked)
    if checkpoint is None and saved_step:
        raise InputError(f"The run in {run.path} has no checkpoint left to continue from. Use another --out.")
    if checkpoint is not None:
        _announce_changes(earlier, config, launch)
    return Start(checkpoint=checkpoint)


def loaded_revisions(config: Config) -> dict[str, str]:
    """Once this process has loaded the starting model."""
    towers = [tower.name for tower in config.towers.values() if tower.pretrained]
    names = filter(None, [*([config.init] if config.init else towers), config.decoder.name, config.teacher])
    return {name: pinned(name) for name in names if pinned(name) != name}


def is_out_of_patience(run: Run, config: Config) -> bool:
    kept, patience = run.read_kept(), config.train.patience
    return patience is not None and kept.get("finished", True) and kept.get("since_best", 0) >= patience


class SameImages:
    """A checkpoint holds the digest of each training image. Names and captions are checked before it is opened."""

    def __init__(self, records: Records | None) -> None:
        self._records = records
        self._digests = self._before = records.digests if records else np.zeros(0, dtype=np.int64)

    def state_dict(self) -> dict[str, Tensor]:
        # An image that is missing for a while keeps its digest.
        digests = np.where(self._digests == 0, self._before, self._digests)
        return {"contents": torch.from_numpy(digests)} if digests.any() else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if "contents" in state:
            self._before = state["contents"].numpy()
        elif self._records and len(state["digests"]) == len(self._records):  # They are of a few pieces of each file.
            stored = state["digests"].numpy()
            self._before = np.where(stored == sampled_digests(self._records), self._digests, stored)

    def check(self, had_bad_images: bool, warn: Warn) -> None:
        """A run that met unreadable images was told to have them mended, so it is only warned."""
        changed = np.flatnonzero((self._before != self._digests) & (self._before != 0) & (self._digests != 0))
        if self._records is None or not len(changed):
            return
        what = f"{len(changed)} images of the training data, such as {self._records.image(changed[0])}, have changed"
        if not had_bad_images:
            raise InputError(f"{what} since the run's checkpoint. Restore them, or choose another --out.")
        warn(f"{what}. Training goes on, since some were unreadable before.")


def _earlier(run: Run) -> Earlier | None:
    # Starting weights that only stand in for the model do not count, so a first step that failed can be tried anew.
    if run.description.exists() and (
        run.model_step() or run.is_finished or list_checkpoints(run) or run.read_metrics()
    ):
        return Earlier(run.read_config(), run.read_launch())
    return None


def _refuse_changes(run: Run, earlier: Earlier, config: Config, launch: Launch) -> None:
    differences, before = _differences(earlier.config.deciding(), config.deciding()), earlier.launch
    if not (differences or launch.data_fingerprint == before.data_fingerprint or before.reading_may_differ):
        differences.append("the training data: its images, texts or labels have changed, or the share that is used")
    if not differences and launch.steps < before.steps:
        differences.append(f"train.epochs or train.steps: {before.steps} steps there, only {launch.steps} now")
    how = f"--config {run.config} --out {run.path}"
    if before.own_code:
        how = f"vtssl.Config.load({str(run.config)!r}, {{'out': {str(run.path)!r}}}) and the data that it had"
    _refuse(run, differences, f"Continue that run with {how}")


def _announce_changes(earlier: Earlier, config: Config, launch: Launch) -> None:
    old, new, before = _rounding(*earlier), _rounding(config, launch), earlier.launch
    for what in (what for what in old if old[what] != new[what]):
        log.warning(f"{what} was {old[what]} and is now {new[what]}. The batches stay; rounding may differ.")
    if launch.steps > before.steps:
        log.info(f"Extending the run from {before.steps} to {launch.steps} steps, on the longer run's schedule.")
    if launch.data_fingerprint != before.data_fingerprint:
        log.warning(
            "This run began with other rules for reading data, and goes on with the training set that today's give. "
            "It may have trained on images that are now held out, so train it anew for scores that you can trust."
        )
    elif before.reading_may_differ:
        log.info("This run goes on with the same batches, but with today's crops and rule for equal captions.")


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
