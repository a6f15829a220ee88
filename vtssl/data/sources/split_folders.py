"""A folder that holds a folder for each split."""

from pathlib import Path

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.columns import preview
from vtssl.data.sources.readers.folders import is_visible, visible_files
from vtssl.data.sources.split_names import splits_among
from vtssl.errors import InputError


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
