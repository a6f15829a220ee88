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
from vtssl.runtime.sharded import fill_from_parts, whole
from vtssl.settings.sections import Head
from vtssl.storage.runs import MODEL_DESCRIPTION

WEIGHTS = "model.safetensors"
# In its place, a sharded run's checkpoint has this folder, with files for each process.
WEIGHT_PARTS = "model"
_CAPTION_DECODER = "decoder"


def begin_saving(
    model: Network, weights: Mapping[str, Tensor], folder: Path, step: int, trained_on: TrainedOn = NOTHING
) -> Callable[[], None]:
    """Returns the function that writes the folder. If `weights` are a copy, it may run while the model trains."""
    folder.mkdir(parents=True, exist_ok=True)
    on_device = any(not own.is_cpu for own in weights.values())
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
        holder: Any = SimpleNamespace(state_dict=lambda: dict(host_copy(weights) if on_device else weights))
        if weights:
            safetensors.torch.save_model(holder, str(folder / WEIGHTS))
        write_versioned(folder / MODEL_DESCRIPTION, description, RUN_FORMAT)

    return finish


def saved_weights(model: Network) -> dict[str, Tensor]:
    """With adapters merged. If the model is sharded, so are they, and every process must call it."""
    with merged(model):
        return model.state_dict(keep_vars=True)


def host_copy(tensors: Mapping[str, Tensor], is_wanted: bool = True) -> dict[str, Tensor]:
    """A whole copy in the host's memory, in which tied weights stay tied. Every process helps to gather shards."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    gathered = ((key, whole(tensor.detach())) for key, tensor in distinct.items())
    copies = {key: tensor.to("cpu", copy=True) for key, tensor in gathered if is_wanted}
    return {name: copies[id(tensor)] for name, tensor in tensors.items() if is_wanted}


def restore_model(folder: Path) -> Model:
    stored = upgrade.model(read_versioned(folder / MODEL_DESCRIPTION))
    try:
        # Building draws weights that are then replaced, which should not move the caller's generator.
        with torch.random.fork_rng(devices=[]):
            model = Model(_description(stored, folder))
        if (folder / WEIGHT_PARTS).is_dir():
            fill_from_parts(model.state_dict(), folder / WEIGHT_PARTS)
        else:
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
