"""A checkpoint of open_clip's training. It holds only weights, so its architecture is found from the files near it."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from vtssl.console import log
from vtssl.errors import InputError, needs_extra
from vtssl.network.towers.hub import locate, read_config, without_scheme
from vtssl.network.towers.weight_files import read_weights

CONFIG = "open_clip_config.json"
PARAMS = "params.txt"
_PREPROCESSING = ("mean", "std", "interpolation", "resize_mode")
_BY_HAND = f'put an {CONFIG} beside the checkpoint, with the architecture\'s JSON under "model_cfg"'


def checkpoint_weights(key: str, file: Path) -> dict[str, Tensor]:
    """The model's weights, without the names that DistributedDataParallel and torch.compile add."""
    stored = read_weights(file)
    weights = {
        name.replace("_orig_mod.", "").removeprefix("module."): values
        for name, values in stored.get("state_dict", stored).items()
        if not name.endswith(".position_ids")  # A buffer that transformers used to save.
    }
    if "logit_scale" not in weights or not any(name.startswith("visual.") for name in weights):
        raise InputError(f"{key} is {file}, a file of weights that are not open_clip's. Name the model's folder.")
    return weights


def checkpoint_config(key: str, file: Path) -> tuple[dict[str, Any], str | None]:
    """What CONFIG would say of a checkpoint, and the folder or repository that may have its tokenizer."""
    # Training writes logs/NAME/params.txt and logs/NAME/checkpoints/epoch_1.pt.
    above = file.absolute().parents
    for folder in above[: 2 if above[0].name == "checkpoints" else 1]:
        if published := read_config(key, str(folder), CONFIG):
            return (published if "model_cfg" in published else {"model_cfg": published}), str(folder)
        if (folder / PARAMS).is_file() and (params := _params(folder / PARAMS)).get("model"):
            published, home = _architecture(key, file, params)
            return _as_trained(published, params), home
    raise InputError(
        f"{key} is {file}, an open_clip checkpoint, which does not say what its architecture is. Put the {PARAMS} of "
        f"its training beside it, or one with a line such as `model: ViT-B-32`. Or {_BY_HAND}."
    )


def _params(file: Path) -> dict[str, Any]:
    params = dict(re.findall(r"^(\w+): *(.*?)\s*$", file.read_text(errors="replace"), re.MULTILINE))
    for name, value in params.items():
        with suppress(ValueError, SyntaxError):  # A string has no quotes.
            params[name] = ast.literal_eval(value)
    return params


def _architecture(key: str, file: Path, params: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    with needs_extra("open_clip"):
        import open_clip
    named = str(params["model"])
    subject = f"{key} is {file}, an open_clip checkpoint of {named}"
    if named != without_scheme(named):
        locate(named)
        if not (published := read_config(key, named, CONFIG)):
            raise InputError(f"{subject}, which has no {CONFIG}. Correct `model` in {PARAMS}, or {_BY_HAND}.")
        return published, named
    named = named.replace("/", "-")
    # A file comes first, as one that is added to open_clip replaces its own of that name.
    own = next(filter(Path.is_file, (folder / f"{named}.json" for folder in file.absolute().parents[:4])), None)
    if not (model := json.loads(own.read_bytes()) if own else open_clip.get_model_config(named)):
        raise InputError(f"{subject}, an architecture that open_clip does not know. Copy {named}.json beside it.")
    # Training that starts from published weights takes their preprocessing too.
    start = open_clip.get_pretrained_cfg(named, str(params.get("pretrained") or ""))
    if start.get("quick_gelu") and not (model.get("quick_gelu") or params.get("force_quick_gelu")):
        log.warning(
            f"{file} is built without QuickGELU, as open_clip now builds {named}. Its older releases turned that on "
            f"for the weights {params['pretrained']}. If one trained it, set `force_quick_gelu: True` in {PARAMS}."
        )
    return {"model_cfg": model, "preprocess_cfg": {name: start[name] for name in _PREPROCESSING if name in start}}, None


def _as_trained(published: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """With the options of the training that change what the model computes."""
    if params.get("use_naflex") or params.get("force_naflex_vision"):
        raise ValueError("it was trained with NaFlex, whose preprocessing vtssl does not have for open_clip")
    model = published["model_cfg"]
    model |= {name: True for name in ("quick_gelu", "custom_text") if params.get(f"force_{name}")}
    if params.get("siglip"):
        model["init_logit_bias"] = -10
    if size := params.get("force_image_size"):
        model["vision_cfg"]["image_size"] = size[0] if isinstance(size, list) and len(size) == 1 else size
    if length := params.get("force_context_length"):
        for part in model.keys() & {"text_cfg", "multimodal_cfg"}:
            model[part]["context_length"] = length
    given = {name: params[f"image_{name}"] for name in _PREPROCESSING if params.get(f"image_{name}")}
    preprocessing = published.get("preprocess_cfg", {}) | given
    for name in preprocessing.keys() & {"mean", "std"}:  # One value stands for all three channels.
        preprocessing[name] = (3 * list(preprocessing[name]))[:3]
    if preprocessing.get("interpolation") == "random":  # Only while it trains.
        preprocessing["interpolation"] = "bicubic"
    return published | {"preprocess_cfg": preprocessing}
