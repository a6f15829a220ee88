"""What a run has trained on. Those of formats 1 and 2 did not record it, so it is found from what they did store."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from vtssl.data.sampling.samplers import IndexSampler
from vtssl.data.sources.earlier_splits import sampled_digests
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import InputError
from vtssl.network.loading import exported_training
from vtssl.network.model import Model
from vtssl.settings.config import Config
from vtssl.storage.runs import MODEL_DESCRIPTION, Run
from vtssl.tasks.base import Task, task_of
from vtssl.training.checkpoints import list_checkpoints


def trained_on_of(
    name: str | Path, loaded: Model | None = None, datasets: Mapping[str, Any] = {}, heirs: tuple[Path, ...] = ()
) -> TrainedOn:
    """For whatever `init` or a tower's name may be. `datasets` are those that the run was given in Python."""
    # A run that is still training may have replaced its model/ since that was `loaded`.
    if loaded and loaded.trained_on.count:
        return loaded.trained_on
    run = Run(Path(name).expanduser().resolve())
    if run.path in heirs:
        return NOTHING
    if not run.path.is_dir():
        return exported_training(str(name))
    for folder in (run.model, run.path):
        if (found := TrainedOn.read(folder)) is not None:
            return found
    if run.description.exists():
        return _of_earlier_run(run, datasets, heirs)
    if not (run.path / MODEL_DESCRIPTION).exists():
        return exported_training(str(run.path))
    owner = next((Run(folder) for folder in run.path.parents[:2] if Run(folder).description.exists()), None)
    if owner is None:
        return TrainedOn.not_known(run.path, "it is a model without its run")
    return _of_earlier_run(owner, datasets, heirs)


def trained_on_so_far(run: Run, config: Config, datasets: Mapping[str, Any]) -> TrainedOn:
    """For a run that is about to start or to resume."""
    for folder in list_checkpoints(run):
        with suppress(InputError):  # Resuming passes over a damaged checkpoint too.
            return _of_earlier_run(run, datasets, ()) if (found := TrainedOn.read(folder)) is None else found
    if run.description.exists() and run.is_finished:
        return trained_on_of(run.path, datasets=datasets)
    return inherited(config, (run.path.resolve(),))


def earlier_sampler(task: Task, splits: Splits, fingerprint: str) -> IndexSampler | None:
    """The sampler of a run's own training set, if an earlier format's rules give that."""
    samplers = (task.sampler(records, lambda _: None) for records in splits.earlier_training_sets())
    return next((sampler for sampler in samplers if sampler.fingerprint() == fingerprint), None)


def inherited(config: Config, heirs: tuple[Path, ...]) -> TrainedOn:
    found, towers = NOTHING, [tower.name for tower in config.towers.values() if tower.pretrained]
    for name in dict.fromkeys([config.init] if config.init else filter(None, [*towers, config.teacher])):
        found |= trained_on_of(name, heirs=heirs)
        if Path(name).is_absolute() and not Path(name).exists():
            found |= TrainedOn.not_known(Path(name), "it is gone")
    return found


def _of_earlier_run(run: Run, datasets: Mapping[str, Any], heirs: tuple[Path, ...]) -> TrainedOn:
    config, launch = run.read_config(), run.read_launch()
    before = inherited(config, (*heirs, run.path.resolve()))
    if not (launch.steps or config.fits_heads):
        return before
    if launch.data_changed:
        return before | TrainedOn.not_known(run.path, "its data was read by other rules")
    sampled, sampler = _stored_digests(run), None
    with suppress(InputError):
        if not (splits := Splits(config.data, config.task.needs, datasets=datasets)).stream:
            sampler = earlier_sampler(task_of(config), splits, launch.data_fingerprint)
    if sampler and not len(sampled):
        return before | sampler.trained_on()
    if sampler:
        # The fingerprint is of names and captions, so only the checkpoint can tell that an image was replaced.
        now = sampled_digests(sampler.records)
        same = TrainedOn.of(sampler.records.select(np.isin(now, sampled)))
        return before | same | TrainedOn(sampled=np.setdiff1d(sampled, now))
    if len(sampled):
        return before | TrainedOn(sampled=sampled, exact_only=True)
    return before | TrainedOn.not_known(run.path, "its data is gone or streamed, or reads differently now")


def _stored_digests(run: Run) -> np.ndarray:
    for folder in list_checkpoints(run):
        with suppress(OSError, KeyError, InputError, safetensors.SafetensorError):
            return np.setdiff1d(safetensors.numpy.load_file(folder / "images.safetensors")["digests"], 0)
    return np.zeros(0, np.int64)
