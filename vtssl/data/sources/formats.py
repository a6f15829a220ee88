"""From a path to its reader. A new format is a module in readers/, a line of READERS, and a name in `Format`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.listing import Request, SplitReaders
from vtssl.data.sources.parts import Opener, joined
from vtssl.data.sources.readers import (
    cifar10,
    coco,
    documents,
    flickr,
    folders,
    json_files,
    omniglot,
    parquet,
    table,
    workbook,
)
from vtssl.data.sources.readers.column_names import preview
from vtssl.data.sources.readers.folders import is_visible, visible_files
from vtssl.data.sources.shards import local
from vtssl.data.sources.shards.catalogue import is_url, names_shards
from vtssl.data.sources.split_names import SPLITS, split_in, splits_among
from vtssl.errors import InputError

READERS: dict[str, Callable[[Path, Request], SplitReaders]] = {
    "csv": table.read,
    "json": json_files.read,
    "jsonl": json_files.read_json_lines,
    "parquet": parquet.read,
    "workbook": workbook.read,
    "flickr": flickr.read,
    "text": documents.read,
    "sidecar": folders.read,
    "classes": folders.read,
    "images": folders.read,
}
LAYOUTS = (coco, omniglot, cifar10)
# The images of COCO 2017, COCO 2014, Omniglot and CIFAR-10. They tell those from users' own data in the same layouts.
PUBLISHED_SIZES = {"train": (118_287, 82_783, 19_280, 50_000), "held_out": (5000, 40_504, 13_180, 10_000)}
SUFFIXES = {".csv": "csv", ".tsv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
SUFFIXES |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook")


def open_root(root: Path, data: Request) -> SplitReaders:
    if parts := _official(root, data):
        return parts
    if data.needs.texts:
        return coco.read_official(root, data)  # Says what is missing.
    name = "omniglot" if "omniglot" in root.name.lower() else "cifar10"
    raise InputError(
        f"data.root is {root}, which holds neither Omniglot's zips nor CIFAR-10's binary files. "
        f"Download one, as with `vtssl prepare {name} --out {root}`, or name images of your own with --data.train."
    )


def has_official_layout(data: Request) -> bool:
    """Whether the training source is laid out as COCO, Omniglot or CIFAR-10 is."""
    if not (source := data.train or data.root) or not Path(source).is_dir():
        return False
    is_plain_folder = data.train and READERS.get(str(data.format)) is folders.read
    return not is_plain_folder and any(layout.fits(Path(source), data) for layout in LAYOUTS)


def _official(root: Path, data: Request) -> SplitReaders | None:
    return next((layout.read_official(root, data) for layout in LAYOUTS if layout.fits(root, data)), None)


def open_source(source: str, data: Request, key: str) -> SplitReaders:
    """Picks the reader for a path or URL. `key` is the setting that names `source`, for messages."""
    if ("://" in source and not is_url(source)) or "pipe:" in source:
        raise InputError(f"{key} is {source}. vtssl reads files, and shards behind http or https; it runs no command.")
    if data.format == "shards" or (names_shards(source) and (data.format is None or is_url(source))):
        return local.read(source, data)
    path = Path(source)
    if not path.exists() and "*" in path.name and path.suffix == ".parquet":
        return parquet.read_shards(path, sorted(path.parent.glob(path.name.replace("**", "*"))), data)
    if not path.exists():
        raise InputError(f"{key} is {path}, which does not exist.")
    if path.is_dir():
        return _open_folder(path, data, key)
    reader = READERS[data.format or _file_format(path, data)]
    if reader is folders.read:
        raise InputError(f"data.format is {data.format}, which is a kind of folder, but {path} is a file.")
    return reader(path, data)


def _file_format(path: Path, data: Request) -> str:
    suffix = path.suffix.lower()
    if suffix in (".txt", ".token"):
        if flickr.fits(path, data):
            return "flickr"
        return "csv" if data.needs.images or table.fits(path, data) else "text"
    if suffix not in SUFFIXES:
        remedy = "Save it as CSV." if suffix == ".numbers" else "Set data.format."
        raise InputError(f"{path} has none of the endings {', '.join(SUFFIXES)}, .txt and .tar. {remedy}")
    return SUFFIXES[suffix]


def _open_folder(folder: Path, data: Request, key: str) -> SplitReaders:
    if READERS.get(str(data.format)) is not folders.read:
        if parts := _official(folder, data):
            return parts
        if parquet.is_saved(folder):
            return parquet.read_saved(folder, data)
        # Hugging Face's image folders.
        metadata = [
            p for p in sorted(folder.iterdir()) if p.stem.lower() == "metadata" and p.suffix.lower() in SUFFIXES
        ]
        if len(metadata) > 1:
            raise InputError(f"{folder} has both {metadata[0].name} and {metadata[1].name}. Name one as {key}.")
        if metadata:
            return open_source(str(metadata[0]), data, key)
        if data.format in (None, "parquet") and (shards := parquet.shards_in(folder, data)):
            return parquet.read_shards(folder, shards, data)
    if not (splits := split_folders(folder, data) or _manifests_inside(folder, data, key)):
        return (documents if _holds_documents(folder, data) else folders).read(folder, data)

    def opener(path: Path) -> Opener:
        return lambda own: open_source(str(path), own if path.is_file() else replace(own, images=None), key)

    return joined({split: (splits[split], opener(splits[split])) for split in SPLITS if split in splits}, data)


def _manifests_inside(folder: Path, data: Request, key: str) -> dict[str, Path]:
    """The manifest of each split, where captions are needed and the images have none beside them."""
    if data.format or not (data.needs.images and data.needs.texts):
        return {}
    files = (path for path in sorted(folder.iterdir()) if path.suffix.lower() in SUFFIXES and is_visible(path.name))
    counts = {path: count for path in files if (count := _captioned_images(path, data))}
    texts = [text for _, text in folders.image_files(folder, warn=False)] if counts else []
    # A table of a few of the images, such as their credits, is not their manifest.
    if not (found := list(counts)) or any(texts) or sum(counts.values()) <= len(texts) / 2:
        return {}
    splits = {split_in(path.stem) or "train": path for path in found}
    if len(splits) < len(found) or "train" not in splits:
        raise InputError(f"{folder} has captions in {preview(path.name for path in found)}. Name one as {key}.")
    data.warn_once(f"{folder} is read through {preview(path.name for path in found)}. Other images are left out.")
    return splits


def _captioned_images(path: Path, data: Request) -> int:
    with suppress(InputError):
        parts = READERS[SUFFIXES[path.suffix.lower()]](path, replace(data, is_for_training=False)).values()
        return len({row.record.image.name for read in parts for row in read().rows if any(row.record.captions)})
    return 0


def _holds_documents(folder: Path, data: Request) -> bool:
    if data.format or data.needs.images:
        return data.format == "text"
    return not any(text for _, text in folders.image_files(folder, warn=False))


def split_folders(folder: Path, data: Request) -> dict[str, Path]:
    """The folder of each split, or nothing if `folder` is not divided so."""
    entries = [path for path in sorted(folder.iterdir()) if is_visible(path.name)]
    inner = list(filter(Path.is_dir, entries))
    loose = [path.name for path in entries if _is_data(path.name, data) and path.is_file()]
    names = splits_among(path.name for path in inner)
    if not names and len(inner) == 1 and not loose and not inner[0].is_symlink():
        return split_folders(inner[0], data)  # As an archive unpacks.
    named = [path for path in inner if path.name in names and any(files for _, files in visible_files(path))]
    splits = {names[path.name]: _unwrapped(path) for path in named}
    if len(splits) < len(named) or any(_holds_data(path, data) for path in inner if path.name not in names):
        # "train" beside "bus" is a class, and so is "valid" beside "invalid".
        if not {"train"} < splits.keys() or data.split_column is None:
            return {}
        raise InputError(
            f"{folder} holds {preview(path.name for path in inner)}. Name the two that you mean as data.train and "
            "data.val; or, if these are classes, pass --data.split_column null."
        )
    if "train" not in splits and (loose or not splits or data.split_column is None):
        return {}
    if loose:
        data.warn_once(
            f"{len(loose)} files of {folder}, such as {loose[0]}, are in no split's folder and are left out."
        )
    return splits


def _unwrapped(folder: Path) -> Path:
    """Archives often unpack to cars_train/cars_train."""
    entries = (path for path in folder.iterdir() if is_visible(path.name))
    return folder / folder.name if list(entries) == [folder / folder.name] else folder


def _holds_data(folder: Path, data: Request) -> bool:
    return any(_is_data(name, data) for _, files in visible_files(folder) for name in files)


def _is_data(name: str, data: Request) -> bool:
    return is_image_name(name) or (not data.needs.images and name.lower().endswith(".txt"))
