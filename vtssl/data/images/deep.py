"""The images that Pillow would misread: colour of more than 8 bits, and TIFFs in planes or with further bands."""

import io
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, TiffImagePlugin
from tifffile import EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, SAMPLEFORMAT

from vtssl.data.images.pixels import MAX_PIXELS, check_range, check_size, to_levels, white_of

_Tag = ExifTags.Base
_TIFF_MODES = {
    PHOTOMETRIC.MINISWHITE: "L",
    PHOTOMETRIC.MINISBLACK: "L",
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
_ALPHAS = {EXTRASAMPLE.ASSOCALPHA: "a", EXTRASAMPLE.UNASSALPHA: "A"}
_MODES = {2: "LA", 3: "RGB", 4: "RGBA"}
_BIG_TIFF = 43
_CODESTREAM = b"\xff\x4f\xff\x51"


def open_deep(content: bytes) -> Image.Image | None:
    """The image in 8 bits, by the rules for 16-bit grey. None if Pillow reads it rightly."""
    if content.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _tiff(content)
    if content.startswith(b"\x89PNG"):
        return _png(content)
    if content.startswith((b"P3", b"P6")):
        return _ppm(content)
    return _jpeg_2000(content) if content.startswith((_CODESTREAM, b"\0\0\0\x0cjP  ")) else None


def _tiff(content: bytes) -> Image.Image | None:
    tags = _tags(content)
    if not (colours := _TIFF_MODES.get(tags.get(_Tag.PhotometricInterpretation, -1))):
        return None
    bands, bits = tags.get(_Tag.SamplesPerPixel, 1), _first(tags.get(_Tag.BitsPerSample, 1))
    further = _first(tags.get(TiffImagePlugin.EXTRASAMPLES, EXTRASAMPLE.UNASSALPHA if colours == "RGB" else 0))
    mode = colours + (_ALPHAS.get(further, "") if bands > len(colours) and colours != "CMYK" else "")
    if colours == "L" and bands > len(mode):
        raise _too_many(bands)
    in_planes = tags.get(_Tag.PlanarConfiguration) == PLANARCONFIG.SEPARATE
    is_float = _first(tags.get(_Tag.SampleFormat)) == SAMPLEFORMAT.IEEEFP
    if bands == 1 and (bits == 32 if is_float else bits <= 32):
        return None
    if bands == len(mode) and bits <= 8 and not in_planes:
        return None
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        check_size(page.imagewidth, page.imagelength)
        if page.size > 4 * MAX_PIXELS:
            raise _too_many(bands)
        # The axes are the planes, the depth, the rows, the columns and the bands within a plane.
        values = page.asarray(squeeze=False, maxworkers=1)[:, 0].transpose(1, 2, 0, 3)
    values = values.reshape(*values.shape[:2], bands)
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    image = _image(values, mode, 1 if is_float else white_of(bits), is_inverted)
    image.info["icc_profile"] = tags.get(_Tag.InterColorProfile)
    image.getexif()[_Tag.Orientation] = tags.get(_Tag.Orientation, 1)
    return image


def _tags(content: bytes) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Not through tifffile, which logs each odd tag of an ordinary scan."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(content[: 16 if content[2] == _BIG_TIFF else 8])
    (file := io.BytesIO(content)).seek(tags.next)
    tags.load(file)
    return tags


def _png(content: bytes) -> Image.Image | None:
    is_deep, is_grey = content[24:25] == b"\x10", content[25:26] == b"\0"
    if is_grey or not is_deep:
        return None
    shallow = _opened(content, "PNG")
    shallow.load()  # Its tags may follow the pixels.
    return _like(shallow, imagecodecs.png_decode(content), 16)


def _ppm(content: bytes) -> Image.Image | None:
    shallow = _opened(content, "PPM")
    _, _, start, arguments = shallow.tile[0]
    if not isinstance(arguments, tuple) or arguments[-1] < 256:
        return None
    # Pillow keeps 16 bits of a grey image, and one that is three times as wide has the same values.
    header = f"{'P2' if content.startswith(b'P3') else 'P5'} {3 * shallow.width} {shallow.height} {arguments[-1]}\n"
    values = np.asarray(Image.open(io.BytesIO(header.encode() + content[start:]), formats=["PPM"]))
    return _like(shallow, values.reshape(shallow.height, shallow.width, 3), 16)


def _jpeg_2000(content: bytes) -> Image.Image | None:
    if len(sizes := content.partition(_CODESTREAM)[2][:39]) < 39:
        return None
    bands, bits = int.from_bytes(sizes[36:38]), sizes[38] % 128 + 1
    if bands > max(_MODES):
        raise _too_many(bands)
    if bands == 1 or bits <= 8:
        return None
    return _like(_opened(content, "JPEG2000"), imagecodecs.jpeg2k_decode(content, planar=False), bits)


def _opened(content: bytes, kind: str) -> Any:
    image = Image.open(io.BytesIO(content), formats=[kind])
    check_size(*image.size)
    return image


def _like(shallow: Image.Image, values: np.ndarray, bits: int) -> Image.Image:
    """An image of `values`, with the profile and the orientation that Pillow has found."""
    image = _image(values, "CMYK" if shallow.mode == "CMYK" else _MODES[values.shape[2]], white_of(bits))
    image.info = {key: value for key, value in shallow.info.items() if key != "transparency"}
    return image


def _image(values: np.ndarray, mode: str, white: int, is_inverted: bool = False) -> Image.Image:
    count, values = len(mode.rstrip("Aa")), values[..., : len(mode)]
    check_range(values[..., :count], white)
    # Of 16 bits the high byte, as Pillow takes it, so that a file gives the same pixels once Pillow has loaded it.
    levels = (values >> 8).astype(np.uint8) if white == 65535 else to_levels(values, white)
    if is_inverted:
        levels[..., 0] = 255 - levels[..., 0]
    return Image.frombytes(mode, (values.shape[1], values.shape[0]), levels.tobytes()).convert(mode.upper())


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _too_many(bands: int) -> ValueError:
    return ValueError(
        f"it has {bands} bands. Save the three that are red, green and blue as an RGB image, "
        "as `gdal_translate -b 1 -b 2 -b 3 -co PHOTOMETRIC=RGB` does, or one as grey"
    )
