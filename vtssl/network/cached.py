"""A tower, or its trunk, whose weights no longer change, and which therefore sees each input once."""

import hashlib
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vtssl.data.images.decoding import HeldImage, StoredImage, held
from vtssl.data.sources.digests import digest_of
from vtssl.inference.embedder import Encoder
from vtssl.network.identity import fingerprint
from vtssl.network.network import Network
from vtssl.network.towers.base import at_once
from vtssl.network.towers.trunk import STATES, Cached, Trunk
from vtssl.runtime.devices import send
from vtssl.settings.config import Config
from vtssl.storage.features import KEY_BYTES, FeatureStore
from vtssl.threads import batched

# Raise it when vtssl's decoding or pooling changes.
_CACHE_VERSION = 6
_LIBRARIES = ("pillow", "timm", "tokenizers", "torch", "transformers")


class Entry(NamedTuple):
    """An input's features, or else what the tower needs to compute them."""

    key: bytes
    features: np.ndarray | None
    needs: Any = None


class CachedRows(NamedTuple):
    """One side of a batch, for the `CachedTower` of `modality`. `tokens` are those of its texts, if they are known."""

    modality: str
    entries: list[Entry]
    tokens: Any = None
    stacked: Tensor | None = None
    """The features, if the cache had all of them. The entries then have none."""

    @classmethod
    def of(cls, modality: str, entries: list[Entry], tokens: Any = None) -> Self:
        """A tensor leaves a worker through shared memory and is pinned, where arrays would go through a pipe."""
        if any(entry.features is None for entry in entries):
            return cls(modality, entries, tokens)
        stacked = _stacked([entry.features for entry in entries])
        return cls(modality, [entry._replace(features=None) for entry in entries], tokens, stacked)


class Lookup(NamedTuple):
    """Finds inputs in a tower's cache by their content, so that none can go stale. It holds no weights."""

    store: FeatureStore
    whole: Any = None
    """An image tower's own preprocessing."""

    def image(
        self,
        image: StoredImage | HeldImage,
        digest: int,
        pixels: Callable[[HeldImage], Tensor] | None = None,
        way: str = "",
    ) -> Entry:
        """Opens the image only if its `digest` is new. `way` names the preprocessing, if `pixels` is another."""
        if (known := self._entry(f"{digest} {way}")).features is not None:
            return known
        # By the bytes that are decoded, since the file may have changed since its digest was taken.
        now = digest_of((file := held(image)).data)
        entry = known if now == digest else self._entry(f"{now} {way}")
        return entry if entry.features is not None else entry._replace(needs=(pixels or self.whole)(file).numpy())

    def text(self, text: str) -> Entry:
        return self._entry(text)._replace(needs=text)

    def _entry(self, name: str) -> Entry:
        key = hashlib.sha256(name.encode(errors="surrogatepass")).digest()[:KEY_BYTES]
        return Entry(key, *self.store.read([key]))


class CachedTower:
    """A whole tower behind its cache, or only its `trunk`. The text map and G always train, and come after it.

    What it lacks goes through `beneath`, a shorter trunk, so that one pass fills both caches.
    """

    def __init__(
        self,
        network: Network,
        side: str,
        trunk: Trunk | None,
        folder: Path,
        config: Config,
        precision: str = "fp32",
        beneath: "CachedTower | None" = None,
    ) -> None:
        self._network, self._side, self._tower, self._trunk = network, side, network.tower(side), trunk
        self.precision, self._beneath = precision, beneath
        # A trunk that computes in half precision is stored so. NumPy has no bfloat16, and takes its bits as integers.
        self._is_half = trunk is not None and precision in ("bf16", "fp16")
        self.at_once = min(at_once(side, network.device), config.train.micro_batch_size or 2**31)
        self.computed, self.seconds = 0, 0.0
        """How many inputs were not in the cache, and how long they took."""
        # With the depth, since a trunk of all blocks can have the weights of the whole tower.
        about = [_CACHE_VERSION, *map(version, _LIBRARIES), precision, network.device.type, trunk and trunk.depth]
        weights = trunk.weights() if trunk else self._tower.state_dict()
        name = f"{side}-{fingerprint([*about, self._tower.identity()], weights.items())}"
        remedy = "Raise data.cache_gigabytes, or make room."
        most_bytes, dtype = config.data.cache_gigabytes * 1e9, "<i2" if self._is_half else "<f4"
        whole = network.needed_image_tower().resize.whole if side == "image" else None
        self.cache = Lookup(FeatureStore(folder / name, remedy, most_bytes, dtype), whole)

    @property
    def weights(self) -> set[torch.nn.Parameter]:
        """Those that an input skips once it is cached."""
        modules = self._trunk.modules if self._trunk else self._tower.modules()
        return {weight for module in modules for weight in module.parameters(recurse=False)}

    def __call__(self, entries: Sequence[Entry], tokens: Any = None, stacked: Tensor | None = None) -> Cached:
        """What `Tower.features` takes in the place of these inputs."""
        states = send(_stacked(self._rows(entries)) if stacked is None else stacked, self._network.device)
        if not self._trunk:
            return Cached({STATES: states})
        shape, finish = self._trunk.row_shape, self._trunk.finish
        states = states.view(torch.bfloat16 if self._is_half else torch.float32)
        if self._side == "image":
            return Cached({STATES: states.unflatten(1, shape)}, finish)
        tokens = tokens or self._tower.collate([entry.needs for entry in entries])
        return Cached(tokens | {STATES: states.unflatten(1, (-1, shape[-1]))}, finish)

    def embeddings(self, rows: CachedRows) -> Tensor:
        """At unit length, with no gradient."""
        network, inputs = self._network, self(rows.entries, rows.tokens, rows.stacked)
        with network.inferring():
            z = network.represent(self._side, inputs).to(network.log_temperature)
            return torch.nn.functional.normalize(network.projection(self._side)(z), dim=1)

    def encoder(self, precision: str = "fp32") -> Encoder:
        """Gives the tower's features for texts, or for pairs of an image and its digest."""

        def prepare(item: tuple[StoredImage, int]) -> Entry:
            return self.cache.image(*item)

        def encode(items: list[Any]) -> np.ndarray:
            entries = items if self._side == "image" else [*map(self.cache.text, items)]
            if not self._trunk:
                return np.array(self._rows(entries))
            inputs = self(entries)
            with self._network.inferring(precision):
                return self._tower.features(inputs).float().cpu().numpy()

        return Encoder(prepare if self._side == "image" else None, encode, self.at_once, self._tower.keep_pace)

    def _rows(self, entries: Sequence[Entry]) -> list[Any]:
        known = {key: features for key, features, _ in entries if features is not None}
        # Looked up again: a worker runs ahead, and the batch before this one may have brought them.
        asked = {key: needs for key, _, needs in entries if key not in known}
        known |= {key: z for key, z in zip(asked, self.cache.store.read([*asked]), strict=True) if z is not None}
        if new := [Entry(key, None, needs) for key, needs in asked.items() if key not in known]:
            started = time.perf_counter()
            with self._network.inferring(self.precision):
                vectors = [z.numpy() for batch in batched(new, self.at_once) for z in self._vectors(batch)]
            self.computed, self.seconds = self.computed + len(new), self.seconds + time.perf_counter() - started
            self.cache.store.append(keys := [entry.key for entry in new], vectors)
            known.update(zip(keys, vectors, strict=True))
        return [known[entry.key] for entry in entries]

    def _vectors(self, entries: list[Entry]) -> Iterable[Tensor]:
        inputs = self._beneath(entries) if self._beneath else self._tower.collate([entry.needs for entry in entries])
        states = (self._trunk.states if self._trunk else self._tower.features)(inputs)
        states = states.bfloat16().cpu().view(torch.int16) if self._is_half else states.float().cpu()
        if not self._has_padding:
            return states.flatten(1)
        return [row[:length].flatten() for row, length in zip(states, inputs["attention_mask"].sum(dim=1), strict=True)]

    @cached_property
    def _has_padding(self) -> bool:
        """A text trunk's padding is not stored, unless every text is padded to one length."""
        if self._side == "image" or not self._trunk:
            return False
        return self._tower.collate(["a"])["input_ids"].shape[1] != self._tower.other_example()["input_ids"].shape[1]


def _stacked(rows: Sequence[Any]) -> Tensor:
    """Those of shorter texts are padded with zeros."""
    stacked = np.zeros((len(rows), max(map(len, rows))), rows[0].dtype)
    for place, row in zip(stacked, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(stacked)


def frozen_parts(
    network: Network, config: Config, folder: Path, precision: str, later: Config | None = None
) -> dict[str, CachedTower]:
    """For each side, all that `config` freezes of its tower, if that can be cached.

    If the settings of a `later` stage freeze less, their caches are filled on the way.
    """
    parts = {}
    for side, settings in config.towers.items():
        if (trunk := cacheable_trunk(network, side, config)) or settings.frozen:
            shorter, beneath = cacheable_trunk(network, side, later) if later else None, None
            if shorter and not (trunk and trunk.depth <= shorter.depth):
                beneath = CachedTower(network, side, shorter, folder, config, precision)
            parts[side] = CachedTower(network, side, trunk, folder, config, precision, beneath)
    return parts


def cacheable_trunk(network: Network, side: str, config: Config) -> Trunk | None:
    tower, settings = network.tower(side), config.towers[side]
    # Some timm models recompute a whole stage of activations, with the trunk's blocks in it.
    recomputes = side == "image" and config.train.checkpoint_activations
    if settings.frozen or not settings.pretrained or recomputes or not config.data.cache_gigabytes:
        return None
    trunk = tower.split(settings.trainable_blocks)
    return trunk if trunk and trunk.is_separable else None
