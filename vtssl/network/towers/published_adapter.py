"""Merging an adapter that peft has saved into the network that it was trained on."""

from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from vtssl.console import log
from vtssl.errors import InputError, first_line
from vtssl.network.towers.layouts import ADAPTER, Place
from vtssl.network.towers.weight_files import read_weights

_WRAPPER = "base_model.model."


def merge_adapter(network: Any, adapter: Place) -> None:
    """Changes the weights in place. transformers would keep the adapter apart, and pass over what does not fit."""
    file, config = adapter.find("adapter_model.safetensors", "adapter_model.bin"), adapter.find(ADAPTER)
    if not (file and config and (weights := read_weights(file))):
        raise InputError(f"The adapter {adapter.name} has no weights. Copy its adapter_model.safetensors there.")
    from peft import PeftConfig

    training = {name: weight.requires_grad for name, weight in network.named_parameters()}
    try:
        missing = _merge(network, PeftConfig.from_pretrained(str(config.parent)), weights)
    except (ValueError, KeyError, RuntimeError, TypeError) as error:
        raise InputError(
            f"The adapter {adapter.name} cannot be merged into its base, a {type(network).__name__} "
            f"({first_line(error)}). Check base_model_name_or_path in its {ADAPTER}, or merge it where it was "
            "trained, with peft's merge_and_unload, and name the model that you save."
        ) from None
    if missing:
        log.warning(f"The adapter {adapter.name} lacks weights such as {missing[0]}, so those layers stay unchanged.")
    for name, weight in network.named_parameters():  # peft has frozen them.
        weight.requires_grad_(training.get(name, True))


def _merge(network: Any, config: Any, weights: dict[str, Tensor]) -> list[str]:
    """Returns the weights that the adapter's configuration calls for, but that its file lacks."""
    from peft import get_peft_model, set_peft_model_state_dict

    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(f"{config.peft_type.value} learns prompts, not weights")
    part, weights = _trained_part(network, config, {key.removeprefix(_WRAPPER): own for key, own in weights.items()})
    weights = _with_current_names(part, config, weights)
    # A task's wrapper would look for that task's head. A layer with no saved weights must start as no change.
    config.task_type = config.base_model_name_or_path = None
    if getattr(config, "init_lora_weights", None) is False:
        config.init_lora_weights = True
    wrapped: Any = get_peft_model(part, config)
    loading: Any = set_peft_model_state_dict(wrapped, {_WRAPPER + key: own for key, own in weights.items()})
    if loading.unexpected_keys:
        raise ValueError(f"it has no place for {loading.unexpected_keys[0].removeprefix(_WRAPPER)}")
    missing = [key.removeprefix(_WRAPPER) for key in loading.missing_keys if wrapped.base_model.prefix in key]
    wrapped.merge_and_unload(safe_merge=True)
    return missing


def _with_current_names(part: Any, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 5 renamed layers, such as a ViT's `query`, and peft still looks for a LoRA's targets as saved."""
    renamed = weights
    for rule in get_model_conversion_mapping(part):
        if isinstance(rule, WeightRenaming):
            renamed = {rule.rename_source_key(key)[0]: own for key, own in renamed.items()}
    if renamed.keys() == weights.keys() or config.peft_type != "LORA":
        return weights
    if config.rank_pattern or config.alpha_pattern:
        raise ValueError("its rank_pattern or alpha_pattern names layers that transformers has renamed")
    config.target_modules = {key.partition(".lora_")[0] for key in renamed if ".lora_" in key}
    config.layers_to_transform = config.layers_pattern = None
    return renamed


def _trained_part(network: Any, config: Any, weights: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    """The module that the adapter's names start from. It may have been trained with another head, or on one half."""
    trained_as = (config.auto_mapping or {}).get("base_model_class")
    halves = [getattr(network, name) for name in ("vision_model", "text_model") if hasattr(network, name)]
    if half := next((half for half in halves if type(half).__name__ == trained_as), None):
        return half, weights
    body = f"{network.base_model_prefix}."
    if not any(key.startswith(body) for key in weights):
        return network.base_model, weights
    heads = {name for name, _ in network.named_children()} if network.base_model is not network else set()
    if heads >= {key.partition(".")[0] for key in weights}:
        return network, weights
    # The weights outside the body are those of a head that this network does not have.
    for field in ("target_modules", "modules_to_save"):
        if isinstance(names := getattr(config, field, None), set | list):
            setattr(config, field, type(names)(name.removeprefix(body) for name in names))
    return network.base_model, {key.removeprefix(body): own for key, own in weights.items() if key.startswith(body)}
