"""Every change that training and export make to a network, apart from the values that its weights learn."""

import copy
import math
from collections.abc import Iterable

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from vtssl.console import is_main_process, log
from vtssl.network.heads.canonical import Canonical, Directions
from vtssl.network.network import Network
from vtssl.network.towers.patch_dropout import PatchDropout
from vtssl.runtime.kernels.onednn import use_fastest_kernel
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.settings.sections import MIN_TEMPERATURE

# The size of the rows that a fit leaves over. At zero they would never get a gradient.
_SPARE = 0.01


def set_trainable(network: Network, config: Config, patch_dropout: PatchDropout) -> None:
    """Freezes the towers, or their trunks, and gives them the adapters and the patch dropout that `config` asks for."""
    for side, tower in network.towers().items():
        settings = config.towers[side]
        if settings.frozen:
            tower.freeze()
        elif settings.pretrained:
            torch.manual_seed(stable_hash(config.seed, "adapters", side))
            tower.train_only(settings.trainable_blocks, settings.lora_rank)
    network.log_temperature.requires_grad_(config.objective.learn_temperature)
    images = network.image_tower if config.image.patch_dropout and not config.image.frozen else None
    if images and not patch_dropout.attach(images) and is_main_process():
        log.info("image.patch_dropout has no effect, since this tower's blocks need all of the patches in order.")
    use_fastest_kernel(network)


def set_mode(network: Network, training: bool, frozen_batch_norm: bool) -> None:
    network.train(training)
    for module in network.modules() if frozen_batch_norm else ():
        if hasattr(module, "track_running_stats"):
            module.eval()


def freeze(network: Network, names: Iterable[str]) -> None:
    for name in names:
        network.get_parameter(name).requires_grad_(False)


def save_time_or_memory(network: Network, config: Config) -> None:
    """Applies train.checkpoint_activations and train.compile to the towers that train."""
    for tower in (tower for tower in network.towers().values() if not tower.frozen):
        if config.train.checkpoint_activations:
            tower.checkpoint_activations()
        if config.train.compile:
            tower.compile_trained_part()


def synchronise_batch_norm(network: Network) -> None:
    convert_sync_batchnorm(network)


def clamp_temperature(network: Network, start: float) -> None:
    network.log_temperature.detach().clamp_(min=math.log(min(MIN_TEMPERATURE, start)))


@torch.no_grad()
def set_fitted_heads(network: Network, canonical: Canonical, found: Directions, power: float) -> None:
    """The text map predicts the image's features from the text's, so that one head can serve both sides."""
    text_map, rows = network.text_map, len(found.correlations)
    assert isinstance(text_map, nn.Linear)
    predict = found.x_inverse @ found.s
    scale = _scale(text_map.weight, predict)
    text_map.weight.copy_(scale * predict)
    text_map.bias.copy_(scale * (canonical.x_mean - predict @ canonical.s_mean))
    fitted = found.correlations[:, None] ** power * found.x
    for weight in (head.weight for head in (network.head, network.text_head) if isinstance(head, nn.Linear)):
        scale = _scale(weight, fitted)
        weight[rows:] *= _SPARE
        weight[:rows] = scale * fitted


def traceable(network: Network) -> Network:
    """A copy that can become a graph. That cannot count tokens on the host, and channels-last would fix its batch."""
    plain = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    if plain.text_tower:
        plain.text_tower.packs = False
    return plain.eval()


def _scale(random: Tensor, fitted: Tensor) -> float:
    """Cosines ignore the size of the weights, but Adam's steps are relative to it. So it stays as it was."""
    return random.norm().item() / max(fitted.norm().item(), 1e-30)
