"""Building and loading transformers networks, always in float32 and never with code from a model's repository."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel

from vtssl.errors import InputError, did_you_mean
from vtssl.network.towers.hub import is_local
from vtssl.network.towers.layouts import layout_of
from vtssl.network.towers.published_adapter import merge_adapter

# Through these keys a configuration can name code to download and run.
_NAMES_CODE = re.compile(r"implementation|auto_map|quantization|kernel_config|use_kernels")
# By default transformers would keep the stored dtype, often half precision, and fetch kernels for a GPU from the hub.
_LOADING = {"dtype": torch.float32, "trust_remote_code": False, "use_kernels": False, "output_loading_info": True}
# Those that AutoModel does not know, or would give a decoder that they were saved without.
_CLASSES = {
    "siglip_text_model": "SiglipTextModel",
    "siglip2_text_model": "Siglip2TextModel",
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
}


def load_network(kind: Any, name: str, config: Any) -> tuple[Any, dict[str, Any]]:
    """A published network of the class `kind`, with its adapter merged, and transformers' report on its weights."""
    base, adapter = layout_of(name)
    where = base.locate()
    # transformers' own search for an adapter must find none, and would ask the hub in spite of local_files_only.
    search = {"subfolder": "no-adapter"} if is_local(base.name) else {"local_files_only": where["local_files_only"]}
    network, loading = kind.from_pretrained(**where, **_LOADING, adapter_kwargs=search, config=config)
    if adapter:
        merge_adapter(network, adapter)
    return network, loading


def published_config(name: str) -> Any:
    return AutoConfig.from_pretrained(**layout_of(name).base.locate(), trust_remote_code=False)


def stored_config(values: Mapping[str, Any]) -> Any:
    """The configuration that `to_dict` gave."""
    return AutoConfig.for_model(**{key: value for key, value in values.items() if not _NAMES_CODE.search(key)})


def with_options(config: Any, options: Mapping[str, Any], key: str) -> Any:
    """A configuration with the changes of the setting `key`."""
    for name in options:
        if not hasattr(config, name):
            hint = did_you_mean(name, config.to_dict())
            raise InputError(f"{key} sets {name}, which {config.model_type} does not have.{hint}")
    # Built anew, so that what follows from an option is derived again and checked now, not at the first save.
    kept = {k: v for k, v in config.to_dict().items() if k != "layer_types" or "num_hidden_layers" not in options}
    return type(config).from_dict(kept | dict(options)) if options else config


def untrained(config: Any) -> Any:
    if kind := _class_of(config):
        return kind._from_config(config, dtype=torch.float32)
    return AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)


def pretrained(name: str, config: Any, side: str) -> tuple[Any, bool]:
    """A published network, and whether it has the weights of a pooler. All its other weights must be there."""
    network, loading = load_network(_class_of(config) or AutoModel, name, config)
    if missing := sorted(key for key in loading["missing_keys"] if "pooler" not in key):
        raise InputError(
            f"{name} has no weights for {missing[0]} and {len(missing) - 1} more. "
            f"Check {side}.options, or set --{side}.pretrained false."
        )
    return network, not loading["missing_keys"]


def checkpoint_activations(network: Any) -> None:
    enable = getattr(network, "activation_checkpointing_enable", None)  # transformers renamed it.
    (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})


def _class_of(config: Any) -> Any:
    name = None if getattr(config, "is_encoder_decoder", False) else _CLASSES.get(config.model_type)
    return name and getattr(transformers, name)


@contextmanager
def quiet() -> Iterator[None]:
    """Silences progress bars, and reports of weights that were not loaded, which vtssl checks or fills in itself."""
    loggers = [logging.getLogger(name) for name in ("transformers", "open_clip")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    set_hook = transformers.utils.logging.set_tqdm_hook
    hook = set_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
        set_hook(hook)
