"""Building and loading whole open_clip models. open_clip is given only folders, since it cannot be given a revision."""

import tempfile
from pathlib import Path
from typing import Any

from vtssl.errors import InputError, needs_extra
from vtssl.formats.files import write_json
from vtssl.network.towers.hub import explained, fetch, is_local, locate, read_config, without_scheme
from vtssl.network.towers.lower_case import in_its_case
from vtssl.network.towers.networks import published_config, quiet, stored_config
from vtssl.network.towers.tokenizer import load_tokenizer

CONFIG = "open_clip_config.json"
# A text half from transformers is only named in CONFIG, so its own configuration is kept in this subfolder.
TEXT_MODEL = "text_model"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")


def is_open_clip(key: str, name: str) -> bool:
    """Many repositories hold a transformers model too, which is preferred unless the name has open_clip's prefix."""
    both = name == without_scheme(name) and "model_type" in (read_config(key, name, "config.json") or {})
    return not both and bool(read_config(key, name, CONFIG))


def load_whole(key: str, name: str) -> tuple[Any, dict[str, Any]]:
    """A published model and its configuration."""
    with explained(key, name, "Check that open_clip itself can load it."):
        locate(name)
        published, weights = read_config(key, name, CONFIG), fetch(name, *_WEIGHTS)
        if not (weights or is_local(name)):
            raise FileNotFoundError(f"{_WEIGHTS[0]} is neither cached nor to be had from the hub")
        folder = weights.parent if weights else without_scheme(name)
        model = _create(folder, published, text_model_of(name, published), require_pretrained=True)
    if getattr(model, "visual", None) is None or getattr(model, "attn_pool", None) is not None:
        raise InputError(f"{key} is {name}, a {type(model).__name__} whose image half gives no embedding by itself.")
    return model, published


def untrained_whole(published: dict[str, Any], text_model: Any) -> Any:
    """`text_model` configures a text half that comes from transformers. With None, a stand-in takes its place."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG), published)
        return _create(folder, published, text_model, load_weights=False)


def text_model_of(name: str, published: dict[str, Any]) -> Any:
    """The configuration of a text half that comes from transformers, or None for one of open_clip's own."""
    if not (named := _text(published).get("hf_model_name")):
        return None
    with explained("The model", name, f"Check its text model, {named}."):
        stored = read_config("The model", name, f"{TEXT_MODEL}/config.json")
        return stored_config(stored or published_config(named).to_dict())


def tokenizer_of(name: str, published: dict[str, Any]) -> Any:
    with needs_extra("open_clip"):
        import open_clip
    text = _text(published)
    with tempfile.TemporaryDirectory() as scratch, quiet():
        files = [CONFIG, text.get("tiktoken_bpe_path"), text.get("tiktoken_config_path")]
        config, *_ = [fetch(name, file) for file in files if file]
        if named := text.get("hf_tokenizer_name"):
            # The model's own copy comes first, since its revision says nothing about another repository.
            has_copy = fetch(name, "tokenizer_config.json", "tokenizer.json")
            if not (has_copy and is_local(name)):
                write_json(config := Path(scratch, CONFIG), published)
                load_tokenizer(name if has_copy else named).save_pretrained(scratch)
        if config is None:
            raise FileNotFoundError(f"it has no {CONFIG}")
        tokenizer = open_clip.get_tokenizer(f"local-dir:{config.parent}")
        if named:
            tokenizer.tokenizer = in_its_case(tokenizer.tokenizer, str(config.parent))
        return tokenizer


def _create(folder: str | Path, published: dict[str, Any], text_model: Any, **options: Any) -> Any:
    with needs_extra("open_clip"):
        import open_clip
    with tempfile.TemporaryDirectory() as scratch, quiet():
        if text_model is not None:
            text_model.save_pretrained(scratch)
            options["text_cfg"] = _text(published) | {"hf_model_name": scratch, "hf_model_pretrained": False}
        elif _text(published).get("hf_model_name"):
            options["text_cfg"] = {"vocab_size": 1, "width": 8, "heads": 1, "layers": 1}
        return open_clip.create_model(f"local-dir:{folder}", pretrained_text=False, **options)


def _text(published: dict[str, Any]) -> dict[str, Any]:
    config = published.get("model_cfg", published)
    return config.get("text_cfg") or config.get("multimodal_cfg") or {}
