"""The index beside each shard that vtssl packs. It says where each sample lies, so that one can be fetched alone."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vtssl.data.sources.shards.catalogue import Shard
from vtssl.data.sources.shards.remote import fetch_if_there
from vtssl.errors import InputError
from vtssl.formats.files import FORMAT_VERSION, parse_versioned, sync

_SUFFIX = ".index"


class Span(NamedTuple):
    """The bytes of a shard that hold one sample's members."""

    shard: Shard
    start: int
    stop: int
    digest: int
    """Of its image, or 0 in an index from before format 3."""


def write_index(
    tar: Path, ends: Sequence[int], digests: Sequence[int], captioned: np.ndarray, labelled: np.ndarray
) -> None:
    about = {"format_version": FORMAT_VERSION, "bytes": tar.stat().st_size, "ends": ends, "digests": digests}
    has = {"captions": captioned.astype(int).tolist(), "labels": labelled.astype(int).tolist()}
    (file := Path(f"{tar}{_SUFFIX}")).write_text(json.dumps(about | has, separators=(",", ":")))
    sync(file)


def read_index(shard: Shard, texts: str | None) -> list[Span] | None:
    """The samples that have `texts`, which is "captions", "labels" or None for all. None if there is no index."""
    address = shard.address + _SUFFIX
    if shard.size is None or (content := fetch_if_there(address)) is None:
        return None
    index = parse_versioned(content, address)
    try:
        if index["bytes"] != shard.size or len(index["ends"]) != shard.images:
            raise ValueError
        bounds, digests = itertools.pairwise([0, *map(int, index["ends"])]), index.get("digests", [0] * shard.images)
        spans = [Span(shard, *own, int(digest)) for own, digest in zip(bounds, digests, strict=True)]
        return [span for span, has in zip(spans, index[texts], strict=True) if has] if texts else spans
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{address} does not describe its shard. Copy it again, or delete every index.") from None
