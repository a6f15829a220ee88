"""`vtssl export`."""

from pathlib import Path

from vtssl.console import log
from vtssl.export.card import write_card
from vtssl.export.folders import save_classifier, save_for_timm, save_for_transformers
from vtssl.export.graphs import save_as_onnx
from vtssl.files import new_folder
from vtssl.model import load
from vtssl.runs import Run

FORMATS = {"timm": save_for_timm, "transformers": save_for_transformers, "onnx": save_as_onnx}


def export(run: Path, kind: str, out: Path) -> None:
    model, folder = load(run), Run(run.expanduser())
    # A model/ or a checkpoint that is given alone has no settings beside it.
    config = folder.read_config() if folder.description.exists() else None
    with new_folder(out) as partial:
        FORMATS[kind](model, partial)
        save_classifier(model, partial)
        write_card(model, config, kind, partial)
    log.info(f"Exported. {out / 'README.md'} has the lines that reproduce vtssl's features.")
