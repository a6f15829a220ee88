"""Loads the model of a run, or a published one, into torch."""

import math
import os
from pathlib import Path

import torch

from vtssl.console import log
from vtssl.data.sources.trained_on import FILE, NOTHING, TrainedOn
from vtssl.errors import InputError, first_line
from vtssl.inference.onnx_model import is_onnx
from vtssl.network.files import restore_model
from vtssl.network.model import Model
from vtssl.network.network import Description
from vtssl.network.published import read_published
from vtssl.network.towers.layouts import Place, layout_of
from vtssl.runtime.devices import choose_device
from vtssl.settings.sections import Head
from vtssl.storage.runs import MODEL_DESCRIPTION, Run


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Model:
    """Takes what `vtssl.load` does, apart from an ONNX export."""
    run, device = Run.at(path), choose_device("auto") if device == "auto" else device
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device} cannot be used ({first_line(error)}).") from None
    for folder in (run.model, run.path):
        if (folder / MODEL_DESCRIPTION).exists():
            model = restore_model(folder).to(device).eval()
            if folder == run.model and run.description.exists() and not run.is_finished:
                log.warning(f"The run in {path} has not finished, so this is its model of step {model.step}.")
            model.probe_file = run.probe
            return model
    if (published := run.published()) and run.description.exists():
        model = load(published, device)
        model.probe_file = run.probe
        return model
    if published:
        return _published(published).to(device).eval()
    if run.description.exists():
        raise InputError(
            f"The run in {path} has not finished, so it has no model yet. "
            f"Repeat its command to resume it, or load one of the folders in {run.checkpoints}."
        )
    if is_onnx(run.path):
        raise InputError(f"{path} is an ONNX export, which can search, classify and embed. For this, name its run.")
    raise run.missing()


def exported_training(name: str) -> TrainedOn:
    """What a model in a folder or on the hub has trained on, if vtssl exported it or the base of its adapter."""
    for place in dict.fromkeys((Place(name), layout_of(name).base)):
        if file := place.find(FILE):
            return TrainedOn.read(file.parent) or NOTHING
        if (card := place.find("README.md")) and b"\nExported by vtssl" in card.read_bytes():
            return TrainedOn.not_known(Path(place.name), f"it has no {FILE}")
    return NOTHING


def _published(name: str) -> Model:
    # Building draws weights that are then replaced, which should not move the caller's generator.
    with torch.random.fork_rng(devices=[]):
        towers, projections, scale, bias, origin = read_published(name)
        kept = {side: weights for side, weights in projections.items() if weights}
        head = Head("linear", len(kept["text"]["weight"]) if "text" in kept else towers["text"].width, shared=False)
        origin |= {"projections": {side: {"bias": "bias" in weights} for side, weights in kept.items()}}
        model = Model(Description(towers, head, math.exp(-scale), bias, origin))
    for side, weights in kept.items():
        model.projection(side).load_state_dict(weights)
    model.trained_on = exported_training(name)
    return model
