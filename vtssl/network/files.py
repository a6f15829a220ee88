"""A model's folder: model.json, which says how to build the model, and its weights."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from vtssl.data.sources.trained_on import NOTHING, TrainedOn
from vtssl.errors import InputError, first_line
from vtssl.formats import upgrade
from vtssl.formats.files import RUN_FORMAT, read_versioned, write_versioned
from vtssl.network.heads.caption_decoder import CaptionDecoder
from vtssl.network.heads.predictor import predictor_of
from vtssl.network.model import Model
from vtssl.network.network import Description, Network
from vtssl.network.towers.adapters import merged
from vtssl.network.towers.base import restore_tower
from vtssl.registry import TOWERS
from vtssl.settings.sections import Head
from vtssl.storage.runs import MODEL_DESCRIPTION

WEIGHTS = "model.safetensors"
_CAPTION_DECODER = "decoder"


def begin_saving(model: Network, folder: Path, step: int, trained_on: TrainedOn = NOTHING) -> Callable[[], None]:
    """Copies the weights to the host. Returns the function that writes them, which may run while the model trains."""
    folder.mkdir(parents=True, exist_ok=True)
    with merged(model):
        weights = host_copy(model.state_dict(keep_vars=True))
    description = {
        "step": step,
        **{name: tower.describe(folder / name) for name, tower in model.towers().items()},
        "decoder": model.decoder is not None,
        "caption_decoder": model.caption_decoder and model.caption_decoder.describe(folder / _CAPTION_DECODER),
        "head": model.head_settings.shape(),
        "task": model.task and {"name": model.task.name, "arguments": model.task.arguments()},
        "classifier": model.fitted_classifier and model.fitted_classifier.arguments(),
        "origin": model.origin,
        "logit_bias": model.logit_bias is not None,
    }

    def finish() -> None:
        trained_on.write(folder)
        # Unlike save_file, this takes tied and channels-last weights.
        holder: Any = SimpleNamespace(state_dict=lambda: dict(weights))
        safetensors.torch.save_model(holder, str(folder / WEIGHTS))
        write_versioned(folder / MODEL_DESCRIPTION, description, RUN_FORMAT)

    return finish


def host_copy(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy in the host's memory. Weights that are tied stay tied."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in distinct.items()}
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


def restore_model(folder: Path) -> Model:
    stored = upgrade.model(read_versioned(folder / MODEL_DESCRIPTION))
    try:
        # Building draws weights that are then replaced, which should not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            model = Model(_description(stored, folder))
        safetensors.torch.load_model(model, folder / WEIGHTS)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # tokenizers raises a bare Exception.
        raise InputError(f"The model in {folder} is damaged ({first_line(error)}). Copy it again.") from None
    model.step, model.trained_on = stored["step"], TrainedOn.read(folder) or NOTHING
    return model


def _description(stored: dict[str, Any], folder: Path) -> Description:
    captions, task = stored["caption_decoder"], stored["task"]
    return Description(
        {side: restore_tower(side, stored[side], folder / side) for side in TOWERS if side in stored},
        Head(**stored["head"]),
        logit_bias=0.0 if stored["logit_bias"] else None,
        origin=stored["origin"],
        decoder=stored["decoder"],
        caption_decoder=captions and (lambda tower: CaptionDecoder.restore(tower, captions, folder / _CAPTION_DECODER)),
        predictor=task and predictor_of(task["name"], lambda kind, tower: kind(tower, **task["arguments"])),
        classifier=stored["classifier"],
    )
