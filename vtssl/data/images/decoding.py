"""Decoding. Training, evaluation and `encode_images` all see an image through `decode`."""

import io
import itertools
import math
import os
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from vtssl.data.images.deep import open_deep
from vtssl.data.images.heif import open_heif
from vtssl.data.images.pixels import MAX_PIXELS, check_size, to_srgb
from vtssl.errors import InputError, first_line

T = TypeVar("T")

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".jp2"),
)
# How the name of an image begins if its row gives none.
NO_NAME = "(no name in "
# A fixed list, since Pillow would hand a PostScript file to Ghostscript, whatever its name.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_rewinding = threading.Lock()
_UNICODE_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class StoredImage(NamedTuple):
    """The file `name` in the folder `container`, or `size` bytes at `offset` of the file `container`."""

    name: str
    container: str
    offset: int = 0
    size: int = -1

    def __str__(self) -> str:
        return str(Path(self.container, self.name)) if self.size < 0 else f"{self.name} in {self.container}"

    def opened(self, buffering: int = -1) -> IO[bytes]:
        """The file that holds the image. Not through pathlib, which would take most of the time for a small one."""
        if self.size >= 0:
            return open(self.container, "rb", buffering)  # noqa: PTH123
        path = os.path.join(self.container, self.name)  # noqa: PTH118
        return open(path if os.path.isfile(path) else self.file(), "rb", buffering)  # noqa: PTH113, PTH123

    def read(self) -> bytes:
        # A whole file needs no buffer. A part does, since one raw read may return less than was asked for.
        with self.opened(0 if self.size < 0 else -1) as file:
            if self.offset:
                file.seek(self.offset)
            return file.read(self.size)

    def exists(self) -> bool:
        try:
            return self.size >= 0 or bool(self.file())
        except (OSError, ValueError):
            return False

    def file(self) -> Path:
        """The path of an image that is a file of its own, as this disk spells it."""
        path = Path(self.container, self.name)
        if path.is_file():
            return path
        # A manifest from a Mac or Windows may call a.JPG a.jpg, or spell é another way than this disk does.
        for form, suffix in itertools.product(_UNICODE_FORMS, (path.suffix, path.suffix.lower(), path.suffix.upper())):
            name = unicodedata.normalize(form, self.name.removesuffix(path.suffix) + suffix)
            if (file := Path(self.container, name)).is_file():
                return file
        raise FileNotFoundError(f"{path} is missing")


class HeldImage(NamedTuple):
    """The bytes of an image. `origin` says where they came from."""

    name: str
    origin: object
    data: bytes

    def __str__(self) -> str:
        return str(self.origin)

    def read(self) -> bytes:
        return self.data


ImageInput = StoredImage | HeldImage | Image.Image | str | os.PathLike[str]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


class BadImage(InputError):
    def __init__(self, image: object, reason: str) -> None:
        super().__init__(image, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"The image {self.args[0]} {self.reason}."


def or_why_not(read: Callable[..., T], *arguments: Any) -> T | BadImage:
    try:
        return read(*arguments)
    except BadImage as error:
        return error


def held(image: StoredImage | HeldImage) -> HeldImage:
    with _explained(image):
        return HeldImage(image.name, image, image.read())


class MinimumSize(NamedTuple):
    """The least that a JPEG may be reduced to while it is decoded."""

    pixels: float
    short_side: float


def decode(source: ImageInput, minimum: MinimumSize | None = None) -> Image.Image:
    """An upright 8-bit sRGB image, as a viewer shows it. A JPEG may come reduced, to no less than `minimum`."""
    if isinstance(source, str | os.PathLike):
        source = StoredImage(os.fspath(source), "")
    if not isinstance(source, StoredImage | HeldImage | Image.Image):
        raise InputError(f"An image must be a path or a PIL image, not {type(source).__name__}.")
    with _explained(source):
        image = _opened(source)
        check_size(*image.size)
        if minimum:
            by_area = math.sqrt(image.width * image.height / minimum.pixels)
            reduction = max(1, int(min(by_area, min(image.size) / minimum.short_side)))
            image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
        image.load()
        turn = None
        # Not exif_transpose, which writes all the tags again and so fails on any odd one.
        with suppress(Exception):
            turn = _UPRIGHT.get(image.getexif()[ExifTags.Base.Orientation])
        return to_srgb(image) if turn is None else to_srgb(image).transpose(turn)


def _opened(source: StoredImage | HeldImage | Image.Image) -> Image.Image:
    if not isinstance(source, Image.Image):
        content = source.read()
        return open_deep(content) or open_heif(content) or Image.open(io.BytesIO(content), "r", _FORMATS)
    # Until Pillow loads the pixels, all of their bits can still be had from the file.
    if isinstance(source, ImageFile.ImageFile) and source.tile and source.fp and not source.tell():
        with _rewinding:
            source.fp.seek(0)
            content = source.fp.read()
        return open_deep(content) or source
    return source


@contextmanager
def _explained(source: object) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise BadImage(str(source), "is missing") from None
    except UnidentifiedImageError:
        raise BadImage(str(source), "is not in a known image format") from None
    except Image.DecompressionBombError:
        raise BadImage(str(source), f"has more than {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Damaged files make Pillow raise nearly any type.
        raise BadImage(str(source), f"cannot be read ({first_line(error)})") from None
