"""TensorBoard and Weights & Biases, through Accelerate's trackers."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from accelerate import PartialState, tracking

from vtssl.errors import InputError, first_line, needs_extra
from vtssl.settings.config import Config
from vtssl.storage.runs import Run


def check_installed(config: Config) -> None:
    for name in _asked(config):
        with needs_extra(name):
            import_module(name)


@contextmanager
def open_trackers(run: Run, config: Config, step: int, is_main: bool) -> Iterator[list[Any]]:
    """Starts the trackers of a run that goes on from `step`. Only the main process has any."""
    if _asked(config):
        PartialState(cpu=config.device == "cpu")  # The trackers need it, and without a launcher nothing has made it.
    with ExitStack() as stack:
        trackers = [_TRACKERS[name](run, config, step) for name in _asked(config) if is_main]
        for tracker in trackers:
            try:
                tracker.start()
            except Exception as error:
                raise InputError(
                    f"log.{tracker.name} cannot start ({first_line(error)}). Mend that, or turn it off."
                ) from None
            stack.callback(tracker.finish)
        yield trackers


def _asked(config: Config) -> list[str]:
    return [name for name in _TRACKERS if getattr(config.log, name)]


def _tensorboard(run: Run, config: Config, step: int) -> Any:
    # purge_step hides what a killed run logged after its last checkpoint.
    return tracking.TensorBoardTracker("tensorboard", str(run.path), purge_step=step + 1)


def _wandb(run: Run, config: Config, step: int) -> Any:
    # The id stays in the folder, so that a resumed run continues its curves.
    file = run.path / "wandb-id.txt"
    if not file.exists():
        file.write_text(secrets.token_hex(8))
    project, name = os.environ.get("WANDB_PROJECT", "vtssl"), os.environ.get("WANDB_NAME", run.path.name)
    return tracking.WandBTracker(
        project, name=name, id=file.read_text(), resume="allow", dir=run.path, config=config.flat()
    )


_TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
