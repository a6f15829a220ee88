"""What each export format can hold, and the refusal of the rest."""

from collections.abc import Callable

from vtssl.errors import InputError
from vtssl.network.model import Model
from vtssl.network.towers.base import Tower
from vtssl.network.towers.clip_text import ClipTextTower
from vtssl.network.towers.image import ImageTower
from vtssl.network.towers.naflex import NaFlexTower
from vtssl.network.towers.open_clip_halves import OpenClipImageTower, OpenClipTextTower
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import TimmTower
from vtssl.network.towers.word_vectors import WordVectorTower


def check_holds(model: Model, kind: str) -> None:
    if obstacle := _OBSTACLES[kind](model):
        raise refusal(model, kind, obstacle)


def refusal(model: Model, kind: str, obstacle: str) -> InputError:
    """The error that names `obstacle`, and the formats to use instead."""
    fitting = [other for other, find in _OBSTACLES.items() if other != kind and not find(model)]
    # A format of one tower is no remedy for a run of two, unless nothing else is.
    whole = [other for other in fitting if other not in ONE_TOWER or len(model.towers()) == 1]
    remedies = whole or [f"{other} for the {ONE_TOWER[other]} tower alone" for other in fitting]
    remedy = f"Use --format {' or '.join(remedies)}." if remedies else "No other format can, so use vtssl.load."
    return InputError(f"--format {kind} cannot hold {obstacle}. {remedy}")


def _original(model: Model) -> str | None:
    if lacking := _lacking(model, "image", "text"):
        return lacking
    return None if model.origin else "a run that did not begin, through init, as a CLIP, SigLIP or open_clip model"


def _sentence_transformers(model: Model) -> str | None:
    if lacking := _lacking(model, "image", "text"):
        return lacking
    if unknown := [tower for tower in model.towers().values() if tower.library is None]:
        return _named(unknown[0])
    image = model.needed_image_tower()
    if image.pooling == "class_and_mean" and image.prefix_tokens > 1:
        return "image.pooling class_and_mean on a tower with register or distillation tokens"
    return None


def _onnx(model: Model) -> str | None:
    image, text = model.image_tower, model.text_tower
    if isinstance(image, NaFlexTower):
        return _named(image)
    if isinstance(text, OpenClipTextTower) or (isinstance(text, ClipTextTower) and text.is_siglip):
        return _named(text)
    if text and not hasattr(text.tokenizer.inner, "backend_tokenizer"):
        return f"a {type(text.tokenizer.inner).__name__}, which has no tokenizer.json"
    return None


def _captioner(model: Model) -> str | None:
    if model.caption_decoder is None:
        return "a run that has no caption decoder"
    image = model.needed_image_tower()
    return _named(image) if image.library is None or isinstance(image, NaFlexTower) else None


def _one_tower(model: Model, library: str) -> str | None:
    if lacking := _lacking(model, side := ONE_TOWER[library]):
        return lacking
    return None if model.tower(side).library == library else _named(model.tower(side))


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


ONE_TOWER = {"timm": "image", "transformers": "text"}
_OBSTACLES: dict[str, Callable[[Model], str | None]] = {
    "original": _original,
    "sentence-transformers": _sentence_transformers,
    "onnx": _onnx,
    "captioner": _captioner,
    "timm": lambda model: _one_tower(model, "timm"),
    "transformers": lambda model: _one_tower(model, "transformers"),
}
