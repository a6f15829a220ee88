"""`vtssl export`: saves a run's model for use without vtssl."""

import json
from pathlib import Path

from vtssl.console import log
from vtssl.export.card import Training, write_card
from vtssl.export.formats import check_holds
from vtssl.formats.files import new_folder
from vtssl.network.identity import weights_identity
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.registry import EXPORTS, resolve
from vtssl.storage.runs import Run, read_kept
from vtssl.workflows.history import trained_on_of


def export(run: Path, kind: str, out: Path) -> None:
    model, folder = load(run), Run(run.expanduser())
    # A model/ or a checkpoint that is given alone has no settings beside it.
    config = folder.read_config() if folder.description.exists() else None
    check_holds(model, kind)
    training = _training(model, folder)
    with new_folder(out) as unfinished:
        resolve(EXPORTS[kind].code)(model, unfinished)
        if head := model.task or model.fitted_classifier:
            head.export(unfinished)
        write_card(model, config, training, kind, unfinished)
        for holder in [unfinished, *_tower_folders(unfinished)]:
            training.trained_on.without_sketches().write(holder)
    if model.caption_decoder and kind != "captioner":
        log.warning(f"--format {kind} has no place for the caption decoder. --format captioner holds it.")
    log.info(f"Exported. Next: run the code in {out / 'README.md'}, which reproduces vtssl's results.")


def _tower_folders(export: Path) -> list[Path]:
    """A tower in a folder of its own, whether of transformers or of timm, can be the start of another run."""
    configs = export.glob("*/config.json")
    return [file.parent for file in configs if json.loads(file.read_bytes()).keys() & {"model_type", "architecture"}]


def _training(model: Model, given: Run) -> Training:
    revisions = given.read_launch().revisions if given.description.exists() else {}
    kept = read_kept(given.model if given.description.exists() else given.path, model.step)
    step, share = kept.get("step", model.step), kept.get("share", 1.0)
    origin = weights_identity(model), trained_on_of(given.path, model), revisions
    return Training(step, share, kept.get("fitted"), *origin)
