"""The `init` setting: what a run takes over from the model that it starts from."""

from vtssl.errors import InputError
from vtssl.network.model import Model
from vtssl.settings.config import Config
from vtssl.settings.layers import preset_values
from vtssl.settings.schema import Layer

# A published model is aligned already: it needs smaller steps than new heads do, and no pull between its two sides.
_FOR_PUBLISHED = {"train.lr": 1e-4, "objective.inverse": 0.0, "objective.inverse_on": "projections"}


def implied_settings(start: Model, config: Config) -> Layer:
    """The settings that `start` brings. They replace the preset's, and the user's own come on top of them."""
    if lacking := config.towers.keys() - start.towers().keys():
        (side,), (other,) = lacking, start.towers()
        raise InputError(f"init is {config.init}, which has no {side} tower. Give it as --{other}.name instead.")
    values: Layer = (
        _architecture(start, config) | {f"{side}.options": {} for side in config.towers} | {"init": config.init}
    )
    if "image" in config.towers:
        tower = start.needed_image_tower()
        values = {"data.image_size": tower.resize.size, "image.pooling": tower.pooling} | values
    if "text" in config.towers:
        text = start.needed_text_tower()
        values = {
            "text.max_length": text.tokenizer.max_length,
            "text.pooling": getattr(text, "pooling", "mean"),
        } | values
    if start.caption_decoder and config.writes_captions:
        values |= {"decoder.name": None, "decoder.input": start.caption_decoder.input}
    if keeps_heads(start, config):
        values["objective.temperature"] = max(start.log_temperature.cpu().double().exp().item(), 1e-4)
        if start.logit_bias is not None and config.objective.negatives != "both_views":
            values["objective.bound"] = "sigmoid"
        # A preset that names a model of its own was tuned for one.
        values |= _FOR_PUBLISHED if start.origin and not preset_values(config.preset)["init"] else {}
    return values


def keeps_heads(start: Model, config: Config) -> bool:
    """Whether the model has a head G, and the task uses one."""
    return config.task.encodes_signal and start.task is None


def check_fits(start: Model, config: Config) -> None:
    for key, own in _architecture(start, config).items():
        if (value := config.flat()[key]) != own:
            raise InputError(
                f"{key} is {value}, but init takes {config.init} whole, where it is {own}. Unset {key}, or "
                "give the towers as --image.name and --text.name instead, which makes new heads."
            )


def _architecture(start: Model, config: Config) -> Layer:
    """The settings that the weights decide."""
    own: dict[str, Layer] = {"image": {"small_stem": False}, "text": {"vocabulary_size": None}}
    sections = {side: {"name": config.init, "pretrained": True, **own[side]} for side in config.towers}
    if keeps_heads(start, config):
        sections["head"] = start.head_settings.shape()
        sections["image"]["pooling"] = start.needed_image_tower().pooling
    return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
