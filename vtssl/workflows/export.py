"""`vtssl export`: saves a run's model for use without vtssl."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.export.card import Smaller, Training, write_card
from vtssl.export.formats import check_holds
from vtssl.formats.files import new_folder
from vtssl.inference.onnx_model import OnnxEmbedder
from vtssl.network.identity import weights_identity
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.registry import EXPORTS, resolve
from vtssl.storage.runs import Run, read_kept
from vtssl.workflows.history import trained_on_of
from vtssl.workflows.shrinking import Shrinking


def export(run: Path, kind: str, out: Path, smaller: Smaller | None = None, overrides: Mapping[str, Any] = {}) -> None:
    """`overrides` name other data to fit and score a `smaller` model on."""
    model, folder = load(run), Run(run.expanduser())
    # A model/ or a checkpoint that is given alone has no settings beside it.
    config = folder.read_config() if folder.description.exists() else None
    check_holds(model, kind)
    training, shrinking = _training(model, folder), None
    with new_folder(out) as unfinished:
        if smaller and smaller.is_asked_for:
            shrinking = Shrinking(model, folder, training.trained_on, smaller, overrides)
        elif kind == "onnx" and config and config.teacher:
            with suppress(InputError):  # Without its data, the card has the figures that the run stored.
                shrinking = Shrinking(model, folder, training.trained_on, Smaller(), {})
        exported = shrinking.narrowed() if shrinking else model
        resolve(EXPORTS[kind].code)(exported, unfinished)
        if shrinking:
            training = training._replace(proof=shrinking.finish(exported, unfinished), trained_on=shrinking.trained_on)
        if kind == "onnx":
            training = training._replace(weights=OnnxEmbedder(unfinished).identity())
        if head := model.task or model.fitted_classifier:
            head.export(unfinished)
        write_card(model, config, training, kind, unfinished, smaller or Smaller())
        for holder in [unfinished, *_tower_folders(unfinished)]:
            training.trained_on.without_sketches().write(holder)
    if (behind := training.behind_teacher or 0) > 1:
        log.warning(f"This student's validation mean recall is {behind:.1f} points below its teacher's.")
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
    return Training(
        step, share, kept.get("fitted"), *origin, {key: kept[key] for key in ("teacher", "student") if key in kept}
    )
