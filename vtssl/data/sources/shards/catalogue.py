"""Which shards a source names, and what its shards.json says of them."""

import glob
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from braceexpand import braceexpand

from vtssl.data.sources.readers.folders import is_visible
from vtssl.data.sources.shards.remote import fetch_if_there
from vtssl.data.sources.split_names import split_in
from vtssl.errors import InputError
from vtssl.formats.files import parse_versioned, read_versioned
from vtssl.settings.sections import Source

DESCRIPTION = "shards.json"

# Each name with a wildcard costs a pass over its folder.
_MOST_SHARDS, _MOST_WITH_WILDCARDS = 300_000, 2000
_DEEPEST = 200
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?")
_COMPRESSED = (".gz", ".tgz", ".bz2", ".xz", ".zst")


class Shard(NamedTuple):
    address: str
    size: int | None = None
    captioned: int | None = None
    """How many of its images have a caption."""
    images: int | None = None


class Catalogue(NamedTuple):
    source: str
    shards: list[Shard]
    classes: Sequence[str] = ()
    multi_label: bool = False


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def names_shards(source: str) -> bool:
    if Path(source).is_dir():
        return (Path(source) / DESCRIPTION).exists() or any(Path(source).glob("*.tar"))
    return is_url(source) or source.lower().endswith((".tar", ".tgz", DESCRIPTION)) or ".tar." in Path(source).name


def catalogues(source: str, data: Source | None = None) -> dict[str, Catalogue]:
    """The splits of a folder, a tar, a pattern such as train-{00..15}.tar or *.tar, or a URL of one of these."""
    name = urlsplit(source).path if is_url(source) else source
    if name.endswith(_COMPRESSED):
        raise InputError(f"{source} is compressed. Decompress it: shards are plain tars, in which vtssl can seek.")
    whole = name.endswith(DESCRIPTION) or (not name.endswith(".tar") if is_url(source) else Path(source).is_dir())
    if is_url(source):
        beside = urljoin(f"{source.removesuffix(DESCRIPTION).rstrip('/')}/" if whole else source, DESCRIPTION)
        content = fetch_if_there(beside)
        described = _described(parse_versioned(content, beside), beside, source) if content is not None else {}
    else:
        file = (Path(source) if Path(source).is_dir() else Path(source).parent) / DESCRIPTION
        described = _described(read_versioned(file), str(file), source) if file.exists() else {}
    if whole and described:
        return described
    if whole and not Path(source).is_dir():
        raise InputError(f"There is no {DESCRIPTION} at {source}. Name the shards, such as .../{{00000..00015}}.tar.")
    known = {shard.address: shard for catalogue in described.values() for shard in catalogue.shards}
    about = next(iter(described.values()), Catalogue(source, []))
    splits = _by_split(_in_folder(Path(source)) if whole else _expand(source), whole, data or Source())
    return {
        split: about._replace(source=source, shards=[known.get(address, Shard(address)) for address in addresses])
        for split, addresses in splits.items()
    }


def _described(description: dict[str, Any], where: str, source: str) -> dict[str, Catalogue]:
    def shard(entry: dict[str, Any]) -> Shard:
        # The name alone, so that the file cannot point anywhere else.
        address = where.removesuffix(DESCRIPTION) + Path(entry["file"]).name
        return Shard(address, entry["bytes"], entry["captioned"], entry["images"])

    try:
        about = [str(name) for name in description["classes"]], description["multi_label"]
        splits = description["splits"].items()
        return {split: Catalogue(f"{source} ({split})", list(map(shard, files)), *about) for split, files in splits}
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{where} is damaged. Restore it, or pack the shards again.") from None


def _expand(pattern: str) -> list[str]:
    if not is_url(pattern) and Path(pattern).exists():
        return [pattern]
    if pattern.count("/") > _DEEPEST:  # glob recurses at each.
        raise InputError(f"{pattern[:60]}... is more than {_DEEPEST} folders deep, which no path is.")
    has_wildcards = not is_url(pattern) and bool(re.search(r"[*?]", pattern))
    try:
        # Counted first, since braceexpand builds whole lists before it yields anything.
        if _count(pattern) > (most := _MOST_WITH_WILDCARDS if has_wildcards else _MOST_SHARDS):
            raise InputError(f"{pattern} stands for more than {most:,} names. Check its ranges.")
        addresses = list(dict.fromkeys(braceexpand(pattern, escape=False)))
    except (ValueError, RecursionError):
        raise InputError(f"The braces of {pattern} do not match. A range is written {{00000..00015}}.") from None
    if not has_wildcards:
        return addresses
    found = sorted({match for address in addresses for match in glob.glob(address)})  # noqa: PTH207
    if not found:
        raise InputError(f"No shard matches {pattern}.")
    return found


def _count(pattern: str) -> int:
    """How many names a pattern stands for at most. Braces are replaced by their counts, from the inside out."""

    def product(text: str) -> int:
        return math.prod(map(int, text.split("\0")[1::2]))

    def counted(braces: re.Match[str]) -> str:
        if ends := _RANGE.fullmatch(braces[1]):
            first, last = (ord(end) if end.isalpha() else int(end) for end in ends.groups()[:2])
            return f"\0{abs(last - first) // max(1, int(ends[3] or 1)) + 1}\0"
        return f"\0{sum(map(product, braces[1].split(',')))}\0"

    pattern, replaced = pattern.replace("\0", " "), 1
    while replaced:
        pattern, replaced = re.subn(r"\{([^{}]*)\}", counted, pattern)
    return product(pattern)


def _in_folder(folder: Path) -> list[str]:
    names = {path.name for path in folder.glob("*.tar") if is_visible(path.name)}
    # A missing shard shows as a gap in the numbers, or as img2dataset's statistics with no tar beside them.
    names |= {path.name.replace("_stats.json", ".tar") for path in folder.glob("[0-9]*_stats.json")}
    series: dict[tuple[str, int], list[int]] = {}
    for match in filter(None, (re.fullmatch(r"(\D*)(\d{1,6})\.tar", name) for name in names)):
        series.setdefault((match[1], len(match[2])), []).append(int(match[2]))
    for (prefix, digits), numbers in series.items():
        if gaps := set(range(min(numbers), max(numbers))) - set(numbers):
            raise InputError(
                f"The shard {folder / f'{prefix}{min(gaps):0{digits}}.tar'} is missing. "
                f"If the gap is meant, name the shards as '{folder / '*.tar'}'."
            )
    return [str(folder / name) for name in sorted(names)]


def _by_split(addresses: list[str], is_folder: bool, data: Source) -> dict[str, list[str]]:
    """Groups shards by the split in their names. A pattern that matches one split alone is taken as it is."""
    splits: dict[str, list[str]] = {}
    for address in addresses:
        splits.setdefault(split_in(Path(address).name) or "train", []).append(address)
    if data.split_column is None:
        return splits if is_folder and "train" in splits else {"train": addresses}
    return splits if is_folder or len(splits) > 1 else {"train": addresses}
