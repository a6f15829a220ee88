"""A network as inference takes it: with NumPy arrays in place of tensors."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vtssl.inference.embedder import Encoder
from vtssl.inference.stored_probe import StoredProbe
from vtssl.network.heads.classifier import Classifier
from vtssl.network.identity import image_identity, index_name, weights_identity
from vtssl.network.network import Network
from vtssl.network.towers.base import at_once
from vtssl.settings.sections import Probe
from vtssl.storage.runs import Run


class TorchEmbedder:
    """The `Embedder` of a `Network`."""

    def __init__(self, network: Network, probe_file: Path | None = None) -> None:
        self._network, self.probe_file = network, probe_file
        self.sides: Collection[str] = tuple(network.towers())
        self.logits = network.logits

    def identity(self) -> str:
        return weights_identity(self._network)

    def image_identity(self) -> str:
        return image_identity(self._network)

    def index_name(self) -> str:
        return index_name(self._network)

    def encoder(self, side: str) -> Encoder:
        return encoder_of(self._network, side)

    def project(self, z: np.ndarray, side: str) -> np.ndarray:
        return self._network.project(torch.from_numpy(z), side).numpy()

    def prompt(self) -> str:
        """The one with which the model's run is evaluated."""
        run = Run(self.probe_file.parents[1]) if self.probe_file else None
        has_settings = run and run.description.exists() and run.config.exists()
        return run.read_config().probe.prompt if run and has_settings else Probe.prompt

    def classifier(self) -> StoredProbe | None:
        if self._network.fitted_classifier:
            return self._network.fitted_classifier.probe()
        if not isinstance(head := self._network.task, Classifier):
            return None
        weight, bias = (part.detach().float().cpu().numpy() for part in (head.linear.weight, head.linear.bias))
        return StoredProbe(weight, bias, head.classes, head.exclusive, next(iter(self.sides)))


def encoder_of(network: Network, side: str, precision: str = "fp32", mapped: bool = True) -> Encoder:
    """Gives the features Z of one side. Those that are not `mapped` stop before the text map."""
    tower = network.tower(side)

    def encode(prepared: list[Any]) -> np.ndarray:
        with network.inferring(precision):
            inputs = tower.collate(prepared)
            return (network.represent(side, inputs) if mapped else tower(inputs)).float().cpu().numpy()

    prepare = network.needed_image_tower().resize.whole if side == "image" else None
    return Encoder(prepare, encode, at_once(side, network.device), tower.keep_pace)


def captioner_of(network: Network) -> Encoder:
    """Gives a caption for each image, in place of its features."""
    decoder, tower = network.needed_caption_decoder(), network.needed_image_tower()

    def write(pixels: list[Any]) -> np.ndarray:
        with network.inferring():
            return np.array([*map(decoder.text, decoder.generate(decoder.see(tower(tower.collate(pixels)))))], object)

    return Encoder(tower.resize.whole, write, at_once("image", network.device))
