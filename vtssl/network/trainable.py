"""Every change that training and export make to a network, apart from the values that its weights learn."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn import functional as F

from vtssl.console import is_main_process, log
from vtssl.network.heads.canonical import Canonical, Directions
from vtssl.network.heads.fitted_classifier import FittedClassifier
from vtssl.network.network import Network
from vtssl.network.towers.patch_dropout import PatchDropout
from vtssl.runtime.kernels.onednn import use_fastest_kernel
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.settings.sections import MIN_TEMPERATURE

M = TypeVar("M", bound=Network)

# The size of the rows that a fit leaves over. At zero they would never get a gradient.
_SPARE = 0.01
# As the sigmoid loss would have them in a batch of this size.
_ODDS, _MOST_TO_CALIBRATE = 64, 2000


def set_trainable(network: Network, config: Config, patch_dropout: PatchDropout) -> None:
    """Freezes the towers, or their trunks, and gives them the adapters and the patch dropout that `config` asks for."""
    for side, tower in network.towers().items():
        settings = config.towers[side]
        tower.thaw()
        if settings.frozen:
            tower.freeze()
        elif settings.pretrained:
            torch.manual_seed(stable_hash(config.seed, "adapters", side))
            tower.train_only(settings.trainable_blocks, settings.lora_rank)
    if config.keeps_teachers_images:
        network.head.requires_grad_(False)
    network.log_temperature.requires_grad_(config.objective.learn_temperature)
    images = network.image_tower if config.image.patch_dropout and not config.image.frozen else None
    if images and not patch_dropout.attach(images) and is_main_process():
        log.info("image.patch_dropout has no effect, since this tower's blocks need all of the patches in order.")
    use_fastest_kernel(network)


@contextmanager
def rehearsing(network: M, config: Config) -> Iterator[M]:
    """For steps at a learning rate of 0, after which the network is as it was. Adapters need a copy."""
    if any(tower.lora_rank for tower in config.towers.values()):
        yield copy.deepcopy(network)
        return
    changing = [*network.buffers(), network.log_temperature.data]
    before, trains = [values.clone() for values in changing], {w: w.requires_grad for w in network.parameters()}
    yield network
    for values, earlier in zip(changing, before, strict=True):
        values.copy_(earlier)
    for tower in network.towers().values():
        tower.thaw()
    for weight, requires_grad in trains.items():
        weight.requires_grad_(requires_grad)


def set_mode(network: Network, training: bool, frozen_batch_norm: bool) -> None:
    network.train(training)
    if not any(weight.requires_grad for weight in network.head.parameters()) and network.origin:
        network.head.eval()  # A teacher's, whose BatchNorm must not move either.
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


def set_image_size(network: Network, size: int) -> None:
    with torch.random.fork_rng(devices=[]):
        network.image_tower = network.needed_image_tower().at_size(size).to(network.device)


@torch.no_grad()
def set_temperature(network: Network, temperature: float) -> None:
    """The bias follows, so that the same cosine has a probability of a half."""
    if not math.isclose(before := network.log_temperature.exp().item(), temperature, rel_tol=1e-5):
        network.log_temperature.fill_(math.log(temperature))
        if network.logit_bias is not None:
            network.logit_bias.mul_(before / temperature)


@torch.no_grad()
def calibrate_bias(network: Network, images: Tensor, texts: Tensor) -> None:
    """For a SigLIP whose scores another loss has moved, from the embeddings of some images and texts.

    A softmax learns the odds of a pair only up to a constant. This makes them even at `_ODDS` times a random pair's.
    """
    if network.logit_bias is not None and len(images):
        x, s = (F.normalize(side[:_MOST_TO_CALIBRATE].float()) for side in (images, texts))
        typical = (s @ x.T / network.log_temperature.exp().item()).logsumexp(dim=1).median() - math.log(len(x))
        network.logit_bias.fill_(-typical.nan_to_num().item() - math.log(_ODDS))


@torch.no_grad()
def map_text_head(network: Network, mean: Tensor, matrix: Tensor) -> None:
    """Makes each text embedding s into `matrix @ (s - mean)`. With no bias, it drops the mean's direction instead."""
    head = network.text_head
    assert isinstance(head, nn.Linear)
    matrix, mean = matrix.to(head.weight), mean.to(head.weight)
    if head.bias is None:
        matrix = matrix - (matrix @ (along := F.normalize(mean, dim=0))).outer(along)
    matrix = matrix * _scale(head.weight, matrix @ head.weight)
    head.weight.copy_(matrix @ head.weight)
    if head.bias is not None:
        head.bias.copy_(matrix @ (head.bias - mean))


def add_classifier(network: Network, classifier: FittedClassifier) -> None:
    network.fitted_classifier = classifier.to(network.device)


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


@torch.no_grad()
def set_head(network: Network, side: str, weight: Tensor, bias: Tensor) -> None:
    head = network.projection(side)
    assert isinstance(head, nn.Linear)
    scale = _scale(head.weight, weight)
    head.weight.copy_(scale * weight)
    head.bias.copy_(scale * bias)


def with_fewer_dimensions(network: M, maps: dict[str, Tensor]) -> M:
    """A network for export, which shares this one's weights. Each side's matrix follows its head."""
    narrow = copy.copy(network)
    narrow._modules = dict(network._modules)
    for name, side in (("head", "image"), ("text_head", "text")):
        last = nn.Linear(maps[side].shape[1], len(maps[side]), bias=False).requires_grad_(False)
        last.weight.copy_(maps[side])
        setattr(narrow, name, nn.Sequential(network.projection(side), last).eval())
    return narrow


def traceable(network: M) -> M:
    """A copy that can become a graph. That cannot count tokens on the host, and channels-last would fix its batch."""
    plain = copy.deepcopy(network).to(memory_format=torch.contiguous_format)
    if plain.text_tower:
        plain.text_tower.packs = False
    return plain.eval()


def _scale(random: Tensor, fitted: Tensor) -> float:
    """Cosines ignore the size of the weights, but Adam's steps are relative to it. So it stays as it was."""
    return random.norm().item() / max(fitted.norm().item(), 1e-30)
