"""Whole training states. A checkpoint is a model folder, the optimiser's tensors and state.json; no pickles."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vtssl.console import log
from vtssl.errors import Error, InputError, first_line
from vtssl.files import NewerFormat, read_versioned, sync, write_versioned
from vtssl.model import Model
from vtssl.runs import MODEL_DESCRIPTION, Run

_STATE = "state.json"
_OPTIMIZER = "optimizer.safetensors"


@dataclass
class Progress:
    """Where training stands. Order, augmentation and dropout follow from the step, so they are not here."""

    step: int = 0
    bad_images: int = 0
    skipped_in_a_row: int = 0
    scaler: dict[str, Any] = field(default_factory=dict)


def save_checkpoint(run: Run, model: Model, optimizer: torch.optim.Optimizer, progress: Progress, keep: int) -> None:
    with _staged(run.checkpoints / ".partial") as partial:
        model.save(partial, progress.step)
        tensors = {
            f"{name}:{key}": value.contiguous()
            for name, parameter in _named_parameters(optimizer).items()
            for key, value in optimizer.state.get(parameter, {}).items()
        }
        safetensors.torch.save_file(tensors, partial / _OPTIMIZER)
        checksums = {file.relative_to(partial).as_posix(): _checksum(file) for file in _synced_files(partial)}
        write_versioned(partial / _STATE, {"progress": asdict(progress), "sha256": checksums})
        partial.rename(run.checkpoints / f"step-{progress.step:08d}")
    for old in list_checkpoints(run)[keep:]:
        # Renamed first, so that a kill during the deletion leaves nothing that looks like a checkpoint.
        shutil.rmtree(old.rename(run.checkpoints / ".partial"))


def save_model(run: Run, model: Model, step: int) -> None:
    """Replaces the files of model/ one by one, and last the one that says that it is there."""
    with _staged(run.path / ".partial") as partial:
        model.save(partial, step)
        files = sorted(_synced_files(partial), key=lambda file: file.name == MODEL_DESCRIPTION)
        run.set_results_aside()
        (run.model / MODEL_DESCRIPTION).unlink(missing_ok=True)
        for file in files:
            target = run.model / file.relative_to(partial)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)


def list_checkpoints(run: Run) -> list[Path]:
    """Newest first."""
    found = [path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def newest_whole_checkpoint(run: Run) -> Path | None:
    """Newer ones that are damaged are set aside under another name."""
    damaged: list[Path] = []
    for folder in list_checkpoints(run):
        try:
            _verify(folder)
        except NewerFormat:
            raise
        except InputError as error:
            log.warning(f"The checkpoint {folder} is damaged, so the one before it is tried: {error}")
            damaged.append(folder)
            continue
        for path in damaged:
            aside = path.with_name(f"{path.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        return folder
    if damaged:
        raise InputError(f"Every checkpoint in {run.checkpoints} is damaged. Restore one, or start a new --out.")
    return None


def read_progress(folder: Path) -> Progress:
    return Progress(**read_versioned(folder / _STATE)["progress"])


def restore_optimizer(folder: Path, optimizer: torch.optim.Optimizer) -> None:
    parameters = _named_parameters(optimizer)
    for entry, value in safetensors.torch.load_file(folder / _OPTIMIZER).items():
        name, _, key = entry.rpartition(":")
        parameter = parameters[name]
        # The fused kernel takes for granted that a moment is laid out as its channels-last weight is.
        like = parameter if value.shape == parameter.shape and key != "step" else value
        optimizer.state[parameter][key] = torch.empty_like(like, device=parameter.device).copy_(value)


def _verify(folder: Path) -> None:
    state = read_versioned(folder / _STATE)
    try:
        if f"step-{Progress(**state['progress']).step:08d}" != folder.name:
            raise InputError(f"{_STATE} is of another step.")
        for name, checksum in state["sha256"].items():
            if _checksum(folder / name) != checksum:
                raise InputError(f"{name} has changed since it was written.")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{first_line(error)}.") from None


def _named_parameters(optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    groups = optimizer.param_groups
    return {name: p for group in groups for name, p in zip(group["param_names"], group["params"], strict=True)}


def _synced_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:
        sync(file)
    return files


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


@contextmanager
def _staged(partial: Path) -> Iterator[Path]:
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
    except Exception as error:
        # tokenizers and safetensors report a full disk with types of their own.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        raise Error(
            f"Could not write to {partial.parent} ({first_line(error)}). Earlier checkpoints are untouched: "
            "make room, and repeat the command to resume."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
