"""A run's starting weights, and what it takes over from the model that `init` names."""

import copy
import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from vtssl.console import log
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.network.heads.caption_decoder import CaptionDecoder
from vtssl.network.heads.predictor import Predictor, predictor_of
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.network.network import Description
from vtssl.network.teacher import embedding_width, students_origin
from vtssl.network.towers.base import Tower, tower_type
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.layouts import further_modules
from vtssl.settings.config import Config, is_run
from vtssl.settings.layers import preset_values
from vtssl.settings.schema import Layer

# A published model is aligned already: it needs smaller steps than new heads do, and no pull between its two sides.
_FOR_PUBLISHED = {"train.lr": 1e-4, "objective.inverse": 0.0, "objective.inverse_on": "projections"}
# Where SigLIP starts its bias, since nearly all pairs of a batch are negatives.
_SIGLIP_BIAS = -10.0


def starting_model(
    config: Config, captions: Iterable[str] = (), records: Records | None = None, start: Model | None = None
) -> Model:
    """`captions` are read only to train a tokenizer, and `records` for their classes.

    `start` is the model that `init` or `teacher` names, if it is loaded already.
    """
    if config.teacher:
        return _student(config, captions, start or load(config.teacher))
    if config.init:
        _check_fits(start := start or load(config.init), config)
        runs = dict.fromkeys(config.towers, start)
    else:
        runs = {side: load(settings.name) for side, settings in config.towers.items() if is_run(settings.name)}
    for_tower, for_decoder = itertools.tee(captions) if config.writes_captions else (captions, ())
    earlier = next((run.task for run in runs.values()), None)

    def new_predictor(kind: Any, tower: Tower) -> Predictor:
        return kind.build(tower, config, records, earlier)

    torch.manual_seed(config.seed)
    description = Description(
        {side: _tower(side, config, runs.get(side), for_tower) for side in config.towers},
        config.head,
        _temperature(start)
        if start and _keeps_heads(start, config) and _is_tuned(config)
        else config.objective.temperature,
        _logit_bias(config, start),
        start.origin if start and _keeps_heads(start, config) else None,
        decoder=config.task.sides == ("image", "image") and config.objective.forward > 0,
        caption_decoder=partial(_caption_decoder, config, start, for_decoder) if config.writes_captions else None,
        predictor=predictor_of(config.predictor, new_predictor) if config.predictor else None,
    )
    model = Model(description)
    for name in ("text_map", "head", "text_head", "decoder", "task") if start else ():
        own, theirs = getattr(model, name), getattr(start, name)
        if own is not None and theirs is not None and _layout(own) == _layout(theirs):
            own.load_state_dict(theirs.state_dict())
    return model


def _student(config: Config, captions: Iterable[str], teacher: Model) -> Model:
    for key, own in _of_teacher(teacher, config).items():
        if config.flat()[key] != own and key != "objective.temperature":
            raise InputError(f"{key} must be {own}, to match the teacher. Leave it unset.")
    runs = {
        side: load(own.name) for side, own in config.towers.items() if is_run(own.name) and own.name != config.teacher
    }
    runs |= {side: teacher for side, own in config.towers.items() if own.name == config.teacher}
    for_tower, for_decoder = itertools.tee(captions) if config.writes_captions else (captions, ())
    torch.manual_seed(config.seed)
    towers = {side: _tower(side, config, runs.get(side), for_tower) for side in config.towers}
    towers |= {side: copy.deepcopy(towers[side]) for side, run in runs.items() if run is teacher}
    scores = config.objective.temperature, _logit_bias(config, teacher)
    decoder = partial(_caption_decoder, config, None, for_decoder) if config.writes_captions else None
    model = Model(Description(towers, config.head, *scores, students_origin(teacher, config), caption_decoder=decoder))
    if config.keeps_teachers_images:
        model.head.load_state_dict(teacher.projection("image").state_dict())
    return model


def _of_teacher(teacher: Model, config: Config) -> Layer:
    own = {"head.dim": embedding_width(teacher), "head.shared": False, "objective.temperature": _temperature(teacher)}
    tower = teacher.needed_image_tower()
    kept = {"data.image_size": tower.resize.size, "image.pooling": tower.pooling}
    return own | (kept if config.keeps_teachers_images else {})


def implied_settings(start: Model, config: Config) -> Layer:
    """The settings that `start` brings. They replace the preset's, and the user's own come on top of them."""
    if config.teacher:
        return _of_teacher(start, config)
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
    if _keeps_heads(start, config) and not _is_tuned(config):
        values["objective.temperature"] = _temperature(start)
        if start.logit_bias is not None and config.objective.negatives != "both_views":
            values["objective.bound"] = "sigmoid"
        values |= _FOR_PUBLISHED if start.origin else {}
    return values


def _is_tuned(config: Config) -> bool:
    """A preset that names a model of its own was tuned for one. Its temperature applies from the first step."""
    return bool(preset_values(config.preset)["init"])


def _temperature(model: Model) -> float:
    return max(model.log_temperature.cpu().double().exp().item(), 1e-4)


def _tower(side: str, config: Config, run: Model | None, captions: Iterable[str]) -> Tower:
    if run is None:
        tower, settings = tower_type(side, config).build(config, captions), config.towers[side]
        if settings.pretrained and tower.stored_key != "sentence" and (others := further_modules(settings.name)):
            log.warning(f"The {side} tower is the first module of {settings.name}, without its {' and '.join(others)}.")
        return tower
    if side not in run.towers():
        raise InputError(f"{side}.name is {config.towers[side].name}, a run that has no {side} tower.")
    return run.tower(side).restarted(config)


def _logit_bias(config: Config, start: Model | None) -> float | None:
    if start and start.logit_bias is not None and not config.predictor:
        return start.logit_bias.item()
    return _SIGLIP_BIAS if "contrastive" in config.weights and config.objective.bound == "sigmoid" else None


def _caption_decoder(config: Config, start: Model | None, captions: Iterable[str], tower: ImageTower) -> CaptionDecoder:
    settings, earlier = config.decoder, start.caption_decoder if start else None
    if not earlier or settings.name or earlier.input != settings.input:
        return CaptionDecoder.build(tower, config, captions)
    if others := [k for k, v in settings.options.items() if v not in (None, getattr(earlier.network.config, k, None))]:
        log.warning(f"A run's decoder stays as it is, so these decoder.options are not applied: {others}.")
    return earlier.restarted(tower)


def _layout(part: nn.Module) -> list[object]:
    shapes = {name: weights.shape for name, weights in part.state_dict().items()}
    return [type(part), shapes, getattr(part, "classes", None), getattr(part, "exclusive", None)]


def _keeps_heads(start: Model, config: Config) -> bool:
    """Whether the model has a head G, and the task uses one."""
    return config.task.encodes_signal and start.task is None


def _check_fits(start: Model, config: Config) -> None:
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
    if _keeps_heads(start, config):
        sections["head"] = start.head_settings.shape()
        sections["image"]["pooling"] = start.needed_image_tower().pooling
    return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}
