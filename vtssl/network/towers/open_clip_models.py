"""Building and loading whole open_clip models. open_clip is given only folders, since it cannot be given a revision."""

import tempfile
from pathlib import Path
from typing import Any

from vtssl.errors import InputError, needs_extra
from vtssl.formats.files import write_json
from vtssl.network.towers.hub import explained, fetch, is_local, locate, read_config, without_scheme
from vtssl.network.towers.layouts import Place
from vtssl.network.towers.lower_case import in_its_case
from vtssl.network.towers.networks import published_config, quiet, stored_config
from vtssl.network.towers.open_clip_checkpoints import CONFIG, PARAMS, checkpoint_config, checkpoint_weights
from vtssl.network.towers.tokenizer import load_tokenizer
from vtssl.settings.config import is_weights_file

# A text half from transformers is only named in CONFIG, so its own configuration is kept in this subfolder.
TEXT_MODEL = "text_model"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin")


def is_open_clip(key: str, name: str) -> bool:
    """Many repositories hold a transformers model too, which is preferred unless the name has open_clip's prefix."""
    if is_weights_file(name):
        return True
    if Path(name, PARAMS).is_file() and Path(name, "checkpoints").is_dir() and not fetch(name, *_WEIGHTS):
        raise InputError(f"{key} is {name}, the logs of open_clip's training. Name one file in its checkpoints folder.")
    both = name == without_scheme(name) and "model_type" in (read_config(key, name, "config.json") or {})
    return not both and bool(read_config(key, name, CONFIG))


def load_whole(key: str, name: str) -> tuple[Any, dict[str, Any]]:
    """A published model and its configuration."""
    with explained(key, name, "Check that open_clip itself can load it."):
        model, published = (_from_checkpoint if is_weights_file(name) else _from_folder)(key, name)
    if getattr(model, "visual", None) is None or getattr(model, "attn_pool", None) is not None:
        raise InputError(f"{key} is {name}, a {type(model).__name__} whose image half gives no embedding by itself.")
    return model, published


def _from_folder(key: str, name: str) -> tuple[Any, dict[str, Any]]:
    locate(name)
    published, weights = read_config(key, name, CONFIG), fetch(name, *_WEIGHTS)
    if not (weights or is_local(name)):
        raise FileNotFoundError(f"{_WEIGHTS[0]} is neither cached nor to be had from the hub")
    folder = weights.parent if weights else without_scheme(name)
    return _create(folder, published, text_model_of(name, published), require_pretrained=True), published


def _from_checkpoint(key: str, name: str) -> tuple[Any, dict[str, Any]]:
    weights = checkpoint_weights(key, Path(name))
    published, home = checkpoint_config(key, Path(name))
    model = untrained_whole(published, text_model_of(home or name, published))
    try:
        # Not open_clip's own loader, which would stretch the position embeddings to fit a wrong architecture.
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{key} is {name}, an open_clip checkpoint that does not fit the architecture in its {PARAMS} or {CONFIG} "
            f"({str(error).splitlines()[1].strip().rstrip('.')[:200]}). Correct that file."
        ) from None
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
        if is_checkpoint := is_weights_file(name):
            name = checkpoint_config("The model", Path(name))[1] or name
        config, *_ = [fetch(name, file) for file in files if file]
        if is_checkpoint:  # Its options may differ from those of the folder that it started from.
            write_json(config := Path(scratch, CONFIG), published)
        if named := text.get("hf_tokenizer_name"):
            # The model's own copy comes first, since its revision says nothing about another repository.
            has_copy = fetch(name, "tokenizer_config.json", "tokenizer.json")
            if is_checkpoint or not (has_copy and is_local(name)):
                write_json(config := Path(scratch, CONFIG), published)
                load_tokenizer(name if has_copy else named).save_pretrained(scratch)
        if config is None:
            raise FileNotFoundError(f"it has no {CONFIG}")
        tokenizer = open_clip.get_tokenizer(f"local-dir:{config.parent}")
        if named:
            tokenizer.tokenizer = in_its_case(tokenizer.tokenizer, Place(str(config.parent)))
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
