"""Who may write to a run folder, and whether a command continues the run that is in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vtssl.console import log
from vtssl.distributed import Processes
from vtssl.errors import InputError
from vtssl.files import read_versioned, write_versioned
from vtssl.runs import Run
from vtssl.settings.config import Config
from vtssl.training.checkpoints import list_checkpoints, newest_whole_checkpoint

_FREE = (
    "out",
    "preset",
    "data.cache",
    "data.cache_gigabytes",
    "data.workers",
    "train.checkpoint_activations",
    "data.max_bad_share",
    "train.validate_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "information.every",
    "information.images",
    "information.estimator",
    "log.tensorboard",
    "log.wandb",
)
_CHECKED_APART = ("train.epochs", "train.steps", "train.precision", "train.micro_batch_size", "train.compile", "probe.")


@dataclass(frozen=True)
class Launch:
    """What the settings leave open. Stored in run.json."""

    steps: int
    processes: int
    precision: str
    data_fingerprint: str


@dataclass(frozen=True)
class Start:
    finished: bool = False
    checkpoint: Path | None = None


@contextmanager
def holding(run: Run, processes: Processes) -> Iterator[None]:
    """The operating system's lock, which a killed run cannot leave behind."""
    lock = FileLock(run.path / ".lock", timeout=0)

    def acquire() -> None:
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is training in {run.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise InputError(f"out is {run.path}, which cannot be written ({error.strerror}).") from None

    processes.on_main(acquire)
    try:
        yield
    finally:
        lock.release()


def find_start(run: Run, config: Config, launch: Launch) -> Start:
    if not run.description.exists():
        for path in (run.config, run.metrics, run.information, run.checkpoints, run.model):
            if path.exists():
                raise InputError(f"{path} is not part of a vtssl run and would be overwritten. Use another --out.")
        return Start()
    saved_step = run.model_step()
    if saved_step is None and not list_checkpoints(run) and not run.read_metrics():
        return Start()
    stored = read_versioned(run.description)
    del stored["format_version"]
    before, earlier = run.read_config(), Launch(**stored)
    _refuse_other_run(run, before, config, earlier, launch)
    if saved_step == launch.steps:
        return Start(finished=True)
    checkpoint = newest_whole_checkpoint(run)
    if checkpoint is None and saved_step:
        raise InputError(f"The run in {run.path} has no checkpoint left to continue from. Use another --out.")
    if checkpoint is not None:
        _warn_of_changes(before, config, earlier, launch)
    return Start(checkpoint=checkpoint)


def record_launch(run: Run, config: Config, launch: Launch) -> None:
    write_versioned(run.description, asdict(launch))
    run.write_config(config)


def deciding_settings(config: Config) -> dict[str, Any]:
    """Those that make a run another run, its length aside."""
    return {k: value for k, value in config.flat().items() if k not in _FREE and not k.startswith(_CHECKED_APART)}


def _refuse_other_run(run: Run, before: Config, config: Config, earlier: Launch, launch: Launch) -> None:
    old = deciding_settings(before)
    differences = [
        f"\n  {key}: {old[key]} there, {value} now"
        for key, value in deciding_settings(config).items()
        if value != old[key]
    ]
    if not differences and launch.data_fingerprint != earlier.data_fingerprint:
        differences.append("\n  the training data: its images, texts or labels have changed, or the share that is used")
    if not differences and launch.steps < earlier.steps:
        differences.append(f"\n  train.epochs or train.steps: {earlier.steps} steps there, only {launch.steps} now")
    if differences:
        raise InputError(
            f"{run.path} holds another run:{''.join(differences)}\n"
            f"Choose another --out, or continue that run with --config {run.config} --out {run.path}"
        )


def _warn_of_changes(before: Config, config: Config, earlier: Launch, launch: Launch) -> None:
    for what, old, new in (
        ("train.micro_batch_size", before.train.micro_batch_size, config.train.micro_batch_size),
        ("train.compile", before.train.compile, config.train.compile),
        ("train.precision", earlier.precision, launch.precision),
        ("The number of processes", earlier.processes, launch.processes),
    ):
        if old != new:
            log.warning(f"{what} was {old} and is now {new}: the batches are the same, but not every bit will be.")
    if launch.steps > earlier.steps:
        log.info(f"Extending the run from {earlier.steps} to {launch.steps} steps, on the longer run's schedule.")
