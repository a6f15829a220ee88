"""`vtssl sweep`. Each cell runs in a process of its own, so that even one that is killed takes no other with it."""

import multiprocessing
import os
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vtssl.console import log, printing_messages
from vtssl.errors import Error, InputError, Interrupted, did_you_mean, first_line
from vtssl.evaluation.current import Sources
from vtssl.evaluation.stored import source_of
from vtssl.formats import upgrade
from vtssl.formats.files import check_ours, locked, read_versioned, write_versioned
from vtssl.reporting.sweep_report import write_sweep_report
from vtssl.runtime.devices import choose_device
from vtssl.settings.config import Config
from vtssl.settings.layers import Layers, preset_values
from vtssl.settings.sweeps import DESCRIPTION, Cell, Sweep
from vtssl.storage.runs import Run
from vtssl.training.workers import start_method
from vtssl.workflows.evaluate import measure
from vtssl.workflows.pretrain import pretrain
from vtssl.workflows.sweep_figures import MEASURED, still_current, versions_of

# By the number of epochs, and then by name.
_Figures = dict[str, dict[str, float]]
_HAS_FORKSERVER = "forkserver" in multiprocessing.get_all_start_methods()


def sweep(plan: Sweep, out: Path) -> list[dict[str, Any]]:
    """Runs what is not yet measured, and returns a row for each cell and length."""
    results = plan.results(out)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("A sweep runs its cells in turn, in one process each. Start it with no launcher.")
    if out.exists() and not (out / DESCRIPTION).exists() and any(path.name != ".lock" for path in out.iterdir()):
        raise InputError(f"{out} is not empty, and holds no sweep. Choose another --out.")
    if results != out and not (out / DESCRIPTION).exists():
        raise InputError(f"{out} holds no sweep yet. Run it without --split test first, and choose on validation.")
    check_ours(results / DESCRIPTION)
    for named in {cell.config.device for cell in plan.cells} - {"auto"}:
        choose_device(named)
    failures, sources = dict[Path, str](), Sources()

    def record() -> list[dict[str, Any]]:
        rows = _earlier_rows(plan, out, sources)
        rows += [row for cell in plan.cells for row in _rows(cell, _version(cell, out, sources), failures)]
        write_versioned(results / DESCRIPTION, {"title": plan.title, "rows": rows, "presets": presets})
        write_sweep_report(results, plan.title, rows)
        return rows

    with locked(out, f"Another sweep is running in {out}. Stop it, or choose another --out."):
        presets = _presets(plan, out)
        cells = [
            replace(cell, config=Layers.of(cell.config, presets[cell.config.preset]).config()) for cell in plan.cells
        ]
        plan = replace(plan, cells=cells)
        record()
        for number, cell in enumerate(plan.cells, start=1):
            if cell.epochs[-1] in _lacking(cell, _measured(cell, out, sources)):
                name = ", ".join(filter(None, [cell.panel, cell.label, f"seed {cell.config.seed}"]))
                log.info(f"Cell {number} of {len(plan.cells)}: {name}")
                if failure := _in_own_process(cell, out):
                    log.warning(f"The cell failed, and the sweep goes on: {failure}")
                    failures[cell.folder] = failure
                record()
        return record()


def _presets(plan: Sweep, out: Path) -> dict[str, Any]:
    """The values of each preset when the sweep first used it, so that seeds added later are comparable."""
    stored = upgrade.sweep_presets(read_versioned(out / DESCRIPTION)) if (out / DESCRIPTION).exists() else {}
    return {name: preset_values(name) for name in {cell.config.preset for cell in plan.cells}} | stored


def _earlier_rows(plan: Sweep, out: Path, sources: Sources) -> list[dict[str, Any]]:
    """The stored rows of cells that are not chosen this time, unless they would be averaged with other settings."""
    stored = read_versioned(file)["rows"] if (file := plan.results(out) / DESCRIPTION).exists() else []
    chosen = {cell.folder for cell in plan.cells}
    identities = {cell.folder.parent: _identity(cell) for cell in plan.cells}
    return [
        row
        for row in stored
        if (folder := Path(row["folder"])) not in chosen
        and folder.parent.name in plan.groups
        and (not row["figures"] or still_current(versions_of(out / folder, plan.split)[:1], sources))
        and identities.get(folder.parent, row["of"]) == row["of"]
    ]


def _rows(cell: Cell, version: dict[str, Any], failures: dict[Path, str]) -> list[dict[str, Any]]:
    about = {"panel": cell.panel, "variant": cell.variant, "point": cell.point, "seed": cell.config.seed}
    about |= {"folder": cell.folder.as_posix(), "measure": cell.measure, "steps": cell.config.train.steps}
    about |= {"of": _identity(cell), "has_sources": "sources" in version}
    failure, rows = failures.get(cell.folder), []
    for epochs in cell.epochs:
        own = version.get("figures", {}).get(str(epochs), {})
        figures = {name: value for name, value in own.items() if name in cell.measure}
        ends = {name: [own.get(_end(name, end)) for end in ("low", "high")] for name in figures}
        whole = len(figures) == len(cell.measure)
        about["intervals"] = {name: both for name, both in ends.items() if None not in both}
        rows.append(about | {"epochs": epochs, "figures": figures, "failure": None if whole else failure})
    return rows


def _version(cell: Cell, out: Path, sources: Sources) -> dict[str, Any]:
    """What is stored of a cell for today's data. Figures from other settings do not count."""
    current = still_current(versions_of(out / cell.folder, cell.split), sources)
    return next((own for own in current if own["of"] == _identity(cell)), {})


def _measured(cell: Cell, out: Path, sources: Sources) -> _Figures:
    return _version(cell, out, sources).get("figures", {})


def _lacking(cell: Cell, measured: _Figures) -> list[int]:
    return [epochs for epochs in cell.epochs if set(cell.measure) - measured.get(str(epochs), {}).keys()]


def _identity(cell: Cell) -> str:
    """A hash of what decides a cell's figures."""
    config = cell.config.resolved()
    evaluating = {key: value for key, value in cell.config.flat().items() if key.startswith(("probe.", "information."))}
    deciding, evaluating = config.deciding() | {"seed": None}, evaluating | {"information.every": None}
    return upgrade.sweep_identity(deciding, evaluating, _deciding_length(config), "data.split_column" in config.typed)


def _deciding_length(config: Config) -> tuple[int | None, int | None]:
    """The length, if it matters: unless the learning rate is constant, a short run is no part of a longer one."""
    train = config.train
    return train.steps, None if train.schedule == "constant" and not train.warmup else train.epochs


def _in_own_process(cell: Cell, out: Path) -> str | None:
    """Runs a cell, and returns why it failed, if it did."""
    if _HAS_FORKSERVER:
        multiprocessing.set_forkserver_preload([__name__])
    context: Any = multiprocessing.get_context("forkserver" if _HAS_FORKSERVER else "spawn")
    receiving, sending = context.Pipe(duplex=False)
    # Its own exit handlers never run, so its temporary files are ours to delete.
    scratch = tempfile.TemporaryDirectory(prefix="vtssl-")
    process = context.Process(target=_report_failure, args=(cell, out, scratch.name, start_method(), sending))
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        process.start()
        process.join()
    except KeyboardInterrupt:
        process.terminate()  # It saves first.
        process.join()
        raise Interrupted("The sweep is stopped. Repeat the command to resume.") from None
    finally:
        signal.signal(signal.SIGTERM, before)
        scratch.cleanup()
    if receiving.poll():
        return receiving.recv()
    return f"Its process ended with code {process.exitcode}. Is it out of memory?" if process.exitcode else None


def _report_failure(cell: Cell, out: Path, scratch: str, workers_by: str, sending: Connection) -> None:
    # Or its loader workers would come from a forkserver too, and each would import torch anew.
    multiprocessing.set_start_method(workers_by, force=True)
    tempfile.tempdir = scratch
    try:
        with printing_messages():
            _run(cell, out)
    except KeyboardInterrupt:
        sending.send("It was interrupted.")
    except (Error, OSError) as error:
        sending.send(str(error)[:2000])  # Short enough for the pipe to hold until it is read.
    except Exception as error:
        sending.send(f"{type(error).__name__}: {first_line(error)}.")
        raise


def _run(cell: Cell, out: Path) -> None:
    run, now = Run(out / cell.folder, cell.split), Sources()
    measured, versions = _measured(cell, out, now), versions_of(run.path, cell.split)
    outdated = [own for own in versions if not still_current([own], now)]
    before = run.read_config() if run.read_metrics() else None
    if before and _deciding_length(before) != _deciding_length(cell.config):
        raise InputError(f"{run.path} has another length, and so another schedule. Choose another --out.")
    for epochs in _lacking(cell, measured):
        if not before or epochs >= min(before.train.epochs, cell.epochs[-1]):  # It cannot go back on its curve.
            config = cell.config.changed({"out": str(run.path), "train.epochs": epochs})
            pretrain(config)
            how = {k: v for k, v in config.flat().items() if k.startswith(("probe.", "information.", "device"))}
            how |= {"data.test": config.data.test} if config.data.test else {}
            # These weights are evaluated once, so their features are not worth the disk.
            results = measure(run, {name.partition(".")[0] for name in cell.measure}, how | {"data.cache_gigabytes": 0})
            measured[str(epochs)] = {name: _figure(name, results) for name in cell.measure} | _ends(
                cell.measure, results
            )
            sources = [source_of(run, name, result) for name, result in results.items()]
            stored = {"of": _identity(cell), "figures": measured, "sources": sources, "on_other_data": outdated}
            write_versioned(run.path / MEASURED[cell.split], stored)
        elif outdated:
            log.warning(f"The data of {run.path} has changed, and it cannot go back to epoch {epochs} to be scored.")


def _end(name: str, end: str) -> str:
    """The name of one end of a figure's interval."""
    for_all, slash, group = name.partition("/")
    return f"{name}_{end}" if name.startswith("information.") else f"{for_all}_{end}{slash}{group}"


def _ends(names: Sequence[str], results: dict[str, dict[str, Any]]) -> dict[str, float]:
    found = {f"{result}.{key}": value for result, own in results.items() for key, value in own.items()}
    return {key: found[key] for name in names for end in ("low", "high") if (key := _end(name, end)) in found}


def _figure(name: str, results: dict[str, dict[str, Any]]) -> float:
    result, _, key = name.partition(".")
    figures = {key: value for key, value in results[result].items() if isinstance(value, int | float)}
    if key not in figures:
        raise InputError(f"{result}.json has no figure {key}.{did_you_mean(key, figures)}")
    return figures[key]
