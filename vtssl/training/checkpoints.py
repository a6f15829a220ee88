"""Checkpoints. Each is a model folder, the rest of the training state, and checksums. Nothing is pickled."""

import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from vtssl.console import log
from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import Error, InputError, first_line, is_write_failure
from vtssl.formats import upgrade
from vtssl.formats.files import NewerFormat, checksum, read_versioned, sync, write_versioned
from vtssl.network.files import WEIGHT_PARTS, begin_saving, host_copy, saved_weights
from vtssl.network.model import Model
from vtssl.runtime.distributed import Processes
from vtssl.runtime.folders import to_main
from vtssl.runtime.sharded import is_sharded, mesh_of, own_rows, read_parts, write_parts
from vtssl.storage.runs import MODEL_DESCRIPTION, Run
from vtssl.training.progress import Progress

_STATE, _PARTIAL = "state.json", ".partial"


def write_sharded(run: Run, model: Model, stateful: Mapping[str, Any], processes: Processes) -> None:
    """For a sharded model, before `begin_checkpoint`: each process writes its rows, to a folder for each owner."""
    partial = run.checkpoints / _PARTIAL
    states = {name: {k: t for k, t in own.state_dict().items() if is_sharded(t)} for name, own in stateful.items()}
    states[WEIGHT_PARTS] = {name: values.detach() for name, values in saved_weights(model).items()}
    with _cleared_on_failure(partial, is_owner=processes.is_main):
        processes.on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
        with to_main(partial, processes) as folder:
            for name in (name for name, tensors in states.items() if tensors):
                write_parts(_unshared(states[name]), folder / name)


def begin_checkpoint(
    run: Run, model: Model, stateful: Mapping[str, Any], progress: Progress, keep: int, trained_on: TrainedOn = NOTHING
) -> Callable[[], None]:
    """Copies the state to the host, and returns the function that writes it.

    The tensors of each `stateful` object go to <name>.safetensors, and its other values to state.json.
    """
    partial, plain, tensors, weights = run.checkpoints / _PARTIAL, asdict(progress), {}, {}
    if not mesh_of(model):
        shutil.rmtree(partial, ignore_errors=True)
        weights = host_copy(saved_weights(model))
    with _cleared_on_failure(partial):
        write_model = begin_saving(model, weights, partial, progress.step, trained_on)
        for name, owner in stateful.items():
            state = {key: value for key, value in owner.state_dict().items() if not is_sharded(value)}
            plain[name] = deepcopy({key: value for key, value in state.items() if not isinstance(value, Tensor)})
            tensors[name] = host_copy({key: value for key, value in state.items() if key not in plain[name]})

    def finish() -> None:
        with _cleared_on_failure(partial):
            write_model()
            for name in [name for name, own in tensors.items() if own]:
                safetensors.torch.save_file(_unshared(tensors.pop(name)), partial / f"{name}.safetensors")
            checksums = {file.relative_to(partial).as_posix(): checksum(file) for file in _synced_files(partial)}
            write_versioned(partial / _STATE, {"progress": plain, "sha256": checksums})
            partial.rename(run.checkpoints / f"step-{plain['step']:08d}")
        for old in list_checkpoints(run)[keep:]:
            # Renamed first, so that a kill during the deletion leaves nothing that looks like a checkpoint.
            shutil.rmtree(old.rename(partial))

    return finish


def begin_model(
    run: Run, model: Model, weights: Mapping[str, Tensor], step: int, trained_on: TrainedOn
) -> Callable[[], None]:
    """The same for model/. Its files are replaced one by one, and last model.json, which marks it as complete."""
    shutil.rmtree(partial := run.path / _PARTIAL, ignore_errors=True)
    with _cleared_on_failure(partial):
        write_model = begin_saving(model, weights, partial, step, trained_on)

    def finish() -> None:
        with _cleared_on_failure(partial):
            write_model()
            files = sorted(_synced_files(partial), key=lambda file: file.name == MODEL_DESCRIPTION)
            run.set_results_aside()
            (run.model / MODEL_DESCRIPTION).unlink(missing_ok=True)
            for file in files:
                target = run.model / file.relative_to(partial)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        shutil.rmtree(partial, ignore_errors=True)

    return finish


def list_checkpoints(run: Run) -> list[Path]:
    """The checkpoint folders, newest first."""
    found = [path for path in run.checkpoints.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def newest_whole_checkpoint(run: Run, renames: bool = True) -> Path | None:
    """The newest checkpoint that passes its checksums. It `renames` newer, damaged ones."""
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
        for path in damaged if renames else ():
            aside = path.with_name(f"{path.name}.damaged")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
        return folder
    if damaged:
        raise InputError(f"Every checkpoint in {run.checkpoints} is damaged. Restore one, or start a new --out.")
    return None


def read_progress(folder: Path) -> dict[str, Any]:
    return upgrade.progress(read_versioned(folder / _STATE)["progress"])


def restore(folder: Path, stateful: Mapping[str, Any], mesh: DeviceMesh | None = None) -> Progress:
    """Loads what a checkpoint holds beside the model. `mesh` is that of the model, if it is sharded now."""
    plain = read_progress(folder)
    for name, owner in stateful.items():
        file = folder / f"{name}.safetensors"
        state = plain.pop(name, {}) | (safetensors.torch.load_file(file) if file.exists() else {})
        if state := state | (read_parts(folder / name, mesh) if (folder / name).is_dir() else {}):
            try:
                owner.load_state_dict(state)
            except RuntimeError as error:
                raise InputError(f"The {name} do not fit {folder}: {' '.join(str(error).split())}") from None
    return Progress(**plain)


def _verify(folder: Path) -> None:
    state = read_versioned(folder / _STATE)
    try:
        if f"step-{state['progress']['step']:08d}" != folder.name:
            raise InputError(f"{_STATE} is of another step.")
        for name, expected in state["sha256"].items():
            if checksum(folder / name) != expected:
                raise InputError(f"{name} has changed since it was written.")
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{first_line(error)}.") from None


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies the tensors that share memory, which safetensors refuses."""
    places = {name: own_rows(tensor).untyped_storage().data_ptr() for name, tensor in tensors.items()}
    users = Counter(places.values())
    return {name: (own.clone() if users[places[name]] > 1 else own).contiguous() for name, own in tensors.items()}


def _synced_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for file in files:
        sync(file)
    return files


@contextmanager
def _cleared_on_failure(partial: Path, is_owner: bool = True) -> Iterator[None]:
    """Another process may not clear it, since the main one may be completing it at that moment."""
    try:
        yield
    except BaseException as error:
        if is_owner:
            shutil.rmtree(partial, ignore_errors=True)
        if not is_write_failure(error):
            raise
        raise Error(
            f"Could not write to {partial.parent} ({first_line(error)}). Earlier checkpoints are untouched: "
            "make room, and repeat the command to resume."
        ) from error
