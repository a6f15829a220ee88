"""`vtssl export`: saves a run's towers for use without vtssl."""

from pathlib import Path

from vtssl.console import log
from vtssl.export.card import write_card
from vtssl.export.folders import LIBRARIES, save_for_library
from vtssl.export.graphs import save_as_onnx
from vtssl.files import new_folder
from vtssl.model import load
from vtssl.runs import Run


def export(run: Path, kind: str, out: Path) -> None:
    model, folder = load(run), Run(run.expanduser())
    # A model/ or a checkpoint that is given alone has no settings beside it.
    config = folder.read_config() if folder.description.exists() else None
    with new_folder(out) as partial:
        if kind in LIBRARIES:
            save_for_library(model, kind, partial)
        else:
            save_as_onnx(model, partial)
        if model.task:
            model.task.export(partial)
        write_card(model, config, kind, partial)
    log.info(f"Exported. Next: run the code in {out / 'README.md'}, which reproduces vtssl's features.")
