"""What each export format can hold, and the refusal of the rest."""

from functools import partial

from vtssl.errors import InputError
from vtssl.export import tokenizer_json
from vtssl.network.model import Model
from vtssl.network.towers.base import Tower
from vtssl.network.towers.clip_text import ClipTextTower
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.naflex import NaFlexTower
from vtssl.network.towers.open_clip_halves import OpenClipImageTower, OpenClipTextTower
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import TimmTower
from vtssl.network.towers.word_vectors import WordVectorTower
from vtssl.registry import EXPORTS, resolve


def check_holds(model: Model, kind: str) -> None:
    if obstacle := resolve(EXPORTS[kind].obstacle)(model):
        raise refusal(model, kind, obstacle)


def refusal(model: Model, kind: str, obstacle: str) -> InputError:
    """The error that names `obstacle`, and the formats to use instead."""
    fitting = {name: own for name, own in EXPORTS.items() if name != kind and not resolve(own.obstacle)(model)}
    # A format of one tower is no remedy for a run of two, unless nothing else is.
    whole = [name for name, own in fitting.items() if not own.only or len(model.towers()) == 1]
    remedies = whole or [f"{name} for the {own.only} tower alone" for name, own in fitting.items()]
    remedy = f"Use --format {' or '.join(remedies)}." if remedies else "No other format can, so use vtssl.load."
    return InputError(f"--format {kind} cannot hold {obstacle}. {remedy}")


def original(model: Model) -> str | None:
    if lacking := _lacking(model, "image", "text"):
        return lacking
    return (
        None if model.is_published else "a run that did not begin, through init, as a CLIP, SigLIP or open_clip model"
    )


def router(model: Model) -> str | None:
    if lacking := _lacking(model, "image", "text"):
        return lacking
    if unknown := [tower for tower in model.towers().values() if tower.library is None]:
        return _named(unknown[0])
    image = model.needed_image_tower()
    if image.pooling == "class_and_mean" and image.prefix_tokens > 1:
        return "image.pooling class_and_mean on a tower with register or distillation tokens"
    return None


def onnx(model: Model) -> str | None:
    return tokenizer_json.obstacle(model.text_tower) if model.text_tower else None


def captioner(model: Model) -> str | None:
    if model.caption_decoder is None:
        return "a run that has no caption decoder"
    image = model.needed_image_tower()
    return _named(image) if image.library is None or isinstance(image, NaFlexTower) else None


def _one_tower(model: Model, side: str, library: str) -> str | None:
    if lacking := _lacking(model, side):
        return lacking
    return None if model.tower(side).library == library else _named(model.tower(side))


timm = partial(_one_tower, side="image", library="timm")
transformers = partial(_one_tower, side="text", library="transformers")


def _lacking(model: Model, *sides: str) -> str | None:
    return next((f"a run that has no {side} tower" for side in sides if side not in model.towers()), None)


def _named(tower: Tower) -> str:
    """A tower, by what sets it apart from those that more formats hold."""
    match tower:
        case OpenClipImageTower() | OpenClipTextTower():
            return "an open_clip tower"
        case WordVectorTower():
            return "a tower of word vectors"
        case ClipTextTower():
            return f"the text half of a {'SigLIP' if tower.is_siglip else 'CLIP'}"
        case TextTower():
            return f"a {tower.network_config.model_type} text tower"
        case NaFlexTower():
            return "the image half of a NaFlex SigLIP 2"
        case TimmTower() if tower.description["small_stem"]:
            return "a ResNet with image.small_stem"
        case TimmTower():
            return f"image.pooling {tower.pooling}"
        case ImageTower():
            return f"a {tower.description['architecture']} image tower"
    return f"a {type(tower).__name__}"
