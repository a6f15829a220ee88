"""Fingerprints of weights, which tie results, probes, indexes, caches and model cards to the model they came from."""

import hashlib
from collections.abc import Iterable
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from vtssl.network.network import Network

# A prime, so that the rows of the checksum do not line up with those of a weight matrix.
_WORDS_IN_A_ROW = 1021
_SAMPLE = "Two Dogs, a café and 3 red buses."
# Raise it when vtssl's decoding or pooling changes.
_INDEX_VERSION = 2


def weights_identity(network: Network) -> str:
    """Changes with any weight and with the preprocessing, but not with the device or the libraries' versions."""
    about = _of_images(network) if network.image_tower else []
    if text := network.text_tower:
        tokens = text.tokenizer([_SAMPLE])["input_ids"].tolist()
        about += [tokens, text.tokenizer.max_length, getattr(text, "pooling", "")]
    return _of_weights(about, network.state_dict())


def image_identity(network: Network) -> str:
    """The same for the image tower and its head alone."""
    weights = network.needed_image_tower().state_dict() | network.projection("image").state_dict(prefix="G.")
    return _of_weights(_of_images(network), weights)


def _of_images(network: Network) -> list[object]:
    image = network.needed_image_tower()
    return [tuple(image.resize), image.description["mean"], image.description["std"], image.pooling]


def _of_weights(about: list[object], weights: dict[str, Tensor]) -> str:
    named = sorted(weights.items())
    return fingerprint(about, ((name, own.float() if own.is_floating_point() else own) for name, own in named))


def index_name(network: Network) -> str:
    """Stored indexes are found by it, so it must not change while their embeddings hold."""
    tower, head = network.needed_image_tower(), network.projection("image") if network.text_tower else None
    libraries = map(version, ("pillow", "timm", "transformers"))
    parts = [tower] if head is None else [tower, head]
    weights = (named for part in parts for named in (*part.named_parameters(), *part.named_buffers()))
    return fingerprint([_INDEX_VERSION, *libraries, tower.identity(), tuple(tower.resize), repr(head)], weights)


def fingerprint(about: list[object], weights: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256(ascii(about).encode())
    for name, values in weights:
        digest.update(f"{name} {values.dtype} {tuple(values.shape)}".encode())
        for sums in _checksums(values):
            digest.update(sums)
    return digest.hexdigest()[:32]


def _checksums(weights: Tensor) -> Iterable[bytes]:
    """Lays the bytes out as a table of integers, and sums each row and column. What does not fill a row is kept whole.

    It reads every bit at the speed of memory, several times faster than a hash. Integer sums lose nothing to rounding,
    and weights that move change the sums of their row or their column.
    """
    content = weights.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    whole = len(content) - len(content) % (8 * _WORDS_IN_A_ROW)
    table = content[:whole].view(np.uint64).reshape(-1, _WORDS_IN_A_ROW)
    sums = [table.sum(axis=0), table.sum(axis=1)] if whole else []
    return [part.tobytes() for part in (*sums, content[whole:])]
