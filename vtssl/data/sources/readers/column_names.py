"""Which names of a header could be those of the image, the captions, the labels, the split and the ids."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from vtssl.data.sources.readers.templates import templates_of
from vtssl.settings.sections import Source

# Patterns of names as `plain` spells them. A later one counts only where no name fits an earlier one.
USUAL_NAMES = {
    "image": (
        "image|img|imagepath|imgpath|imagefile|filename|filepath|path|file",
        "imagename|images|photo|picture",
        "imageid",
        "photos|pictures|(main|base|product)image|(main|product)?(image|img|photo)(src|url|link)s?",
    ),
    "caption": (
        "caption|captions|text|title|description|sentence|sentences|alttext",
        "comment|txt",
        "product(title|name|displayname)",
    ),
    "label": ("label|labels|class|classes", "category|categories"),
}
# What chats and annotation tools keep deep in an entry. A question is no caption, nor is a model's prediction.
_DEEP_NAMES = {
    "image": r"\w+\.(user|human)\.content\.(image|imageurl|imageurl\.url)",
    "caption": r"\w+\.(assistant|gpt)(\.(value|content|text))*|annotations\.(result\.value\.)?(text|caption)",
    "label": r"annotations\.(result\.value\.)?(choices|label)",
}
WRAPPER, _CONTENT = r"(data|fields|metadata|attributes|properties)\.", r"\.(text|value|raw|path|src|url|filename)"
_FURTHER_IMAGES = r"(additional|other|extra)images?(url|link)?s?\d{0,2}"
_SPLIT_COLUMNS = ("split|splits|splitname|datasplit", "subset|set|partition", WRAPPER + "split")
_ID_COLUMNS = "(product|patient|group|itemgroup)(id)?|(url)?handle|(parent)?sku"


@lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\s_#-]", "", name.casefold())


def matching(names: Sequence[str], role: str, data: Source) -> list[int]:
    """The positions of the names that could be a role's column, or that are its several columns."""
    if role == "caption" and data.caption_template:
        return [position for name in asked_for(names, role, data) for position in named(names, name)]
    if given := asked_for(names, role, data):
        return [position for name in given for position in named(names, name) or _inside(names, name, role)]
    usual = USUAL_NAMES[role]
    anywhere = f"({'|'.join(usual)})"
    numbered = [rf"({pattern})\d{{1,2}}" for pattern in usual if role == "image"]
    nested = [_DEEP_NAMES[role], *(f"{WRAPPER}({own})" for own in usual), anywhere + _CONTENT, anywhere + r"\..+"]
    # A chat that has no answer has no caption.
    nested = nested[:1] if role == "caption" and {"conversations", "messages"} & {*names} else nested
    return _first_fitting(names, [*usual, *numbered, *nested])


def asked_for(names: Sequence[str], role: str, data: Source) -> list[str]:
    """The columns that the settings name for a role."""
    if role == "caption" and data.caption_template:
        return [column for template in templates_of(data) for column in template.columns]
    given = getattr(data, f"{role}_column")
    if not given or (role == "group" and given == Source.group_column):
        return []
    is_several = role in ("image", "group") and not named(names, given)
    return [name.strip() for name in given.split(",") if name.strip()] if is_several else [given]


def named(names: Sequence[str], given: str) -> list[int]:
    return [names.index(given)] if names.count(given) == 1 else _first_fitting(names, [re.escape(plain(given))])


def of_one_series(names: Sequence[str], found: Sequence[int]) -> list[int]:
    """The columns that go on from the first of `found`, as image2 does from image1, and caption.1 from caption."""
    stem = re.escape(re.sub(r"\.?\d+$", "", plain(names[found[0]])))
    return _first_fitting(names, [rf"{stem}(\.?\d{{1,2}})?"])


def further_images(names: Sequence[str]) -> list[int]:
    return _first_fitting(names, [_FURTHER_IMAGES])


def split_position(names: Sequence[str], data: Source) -> int | None:
    if (given := data.split_column) == Source.split_column:
        return next(iter(_first_fitting(names, _SPLIT_COLUMNS)), None)
    return next(iter(named(names, given)), None) if given else None


def id_positions(names: Sequence[str], data: Source) -> dict[int, str]:
    """The columns whose values make groups, each with its kind. Only ids of one kind can be equal."""
    if data.group_column != Source.group_column:
        found = [position for name in asked_for(names, "group", data) for position in named(names, name)]
    else:
        found = _first_fitting(names, [f"({WRAPPER})?({_ID_COLUMNS})"])
        # WooCommerce's variations name their parent by its SKU or by its ID.
        found += _first_fitting(names, ["parent|id"]) if {"sku", "parent"} <= set(map(plain, names)) else []
    return {position: re.sub(f"^{WRAPPER}", "", plain(names[position])) for position in found}


def preview(names: Iterable[str]) -> str:
    listed = list(names)
    return (", ".join(repr(name[:40]) for name in listed[:20]) or "an empty row") + ", ..." * (len(listed) > 20)


def _inside(names: Sequence[str], outer: str, role: str) -> list[int]:
    """The fields of a nested column that could be what is meant by it."""
    start = re.escape(f"{plain(outer)}.")
    likely = rf"{start}(.*\.)?({'|'.join(USUAL_NAMES[role])}|value|raw|src|url)"
    return _first_fitting(names, [f"(?={start})({_DEEP_NAMES[role]})", likely, f"{start}.+"])


def _first_fitting(names: Sequence[str], patterns: Sequence[str]) -> list[int]:
    ranks = [_rank(name, tuple(patterns)) for name in names]
    best = min(ranks, default=0)
    return [position for position, rank in enumerate(ranks) if rank == best < len(patterns)]


@lru_cache(4096)
def _rank(name: str, patterns: tuple[str, ...]) -> int:
    """Cached, since the entries of a JSON file may each have a header of their own."""
    return next((rank for rank, pattern in enumerate(patterns) if re.fullmatch(pattern, plain(name))), len(patterns))
