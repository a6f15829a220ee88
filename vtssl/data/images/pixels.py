"""From any kind of image to 8-bit sRGB, or to an error that says how to convert it."""

import io
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from vtssl.console import log
from vtssl.data.images.heif import coded_profile

MAX_PIXELS = 150_000_000

_RESCALE = "Rescale it to 8 bits, to the whole range of 16, or to floats from 0 to 1, with one window for all images"
# Resampling leaves a few floats a little beyond 0 and 1.
_MOST_CLIPPED, _BARELY = 0.05, 0.01


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def to_srgb(image: Image.Image) -> Image.Image:
    """Raises a ValueError for values whose meaning the file does not tell."""
    profile = image.info.get("icc_profile") or coded_profile(image.info.get("nclx_profile"))
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.mode == "RGBa":  # Its colours are multiplied by its opacity.
        image = image.convert("RGBA")
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode == "P":
        image = image.convert("RGBA")
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    image = image if image.mode == mode else image.convert(mode)
    if isinstance(profile, bytes) and (transform := _from_profile(profile, mode)):
        image = transform.apply(image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if opacity is None:
        return image
    return Image.alpha_composite(
        Image.new("RGBA", image.size, "white"), Image.merge("RGBA", [*image.split(), opacity])
    ).convert("RGB")


@lru_cache(32)
def _from_profile(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged, which viewers ignore too, or that is sRGB by another name."""
    with suppress(ImageCms.PyCMSError, OSError):
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
        colours = np.indices((6, 6, 6)).reshape(3, 1, -1).transpose(1, 2, 0) * 51
        sample = Image.fromarray(colours.astype(np.uint8)).convert(mode)
        moved = np.abs(np.asarray(transform.apply(sample), dtype=int) - np.asarray(sample.convert("RGB")))
        return transform if moved.max() > 2 else None
    return None


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's `convert` would clip at 255, which turns nearly all of a 16-bit image white."""
    values, tags = np.asarray(image, dtype=np.float32), getattr(image, "tag_v2", {})
    # Pillow leaves the values of a 12-bit TIFF as they are.
    white = 1 if image.mode == "F" else white_of(min(tags.get(ExifTags.Base.BitsPerSample, [16])))
    values = np.where(values == image.info.get("transparency", np.nan), white, values)
    check_range(values, white)
    levels = to_levels(values, white)
    # A TIFF, as radiographs often do, may say that 0 is white.
    return Image.fromarray(255 - levels if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else levels)


def white_of(bits: int) -> int:
    return 2 ** min(16, bits) - 1


def to_levels(values: np.ndarray, white: int) -> np.ndarray:
    return (np.nan_to_num(values) * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)


def check_range(values: np.ndarray, white: int) -> None:
    """Refuses grey or colour values that would be clipped or black. A `white` of 1 stands for floats."""
    values = np.nan_to_num(values)
    lowest, highest = values.min(), values.max()
    if white == 1:
        is_clipped = lowest < -0.5 or highest > 1.5 or (np.abs(values - 0.5) > 0.5 + _BARELY).mean() > _MOST_CLIPPED
    else:
        is_clipped = lowest < 0 or highest > white
    if is_clipped or 0 < highest < white / 256:
        raise ValueError(f"its values run from {lowest:g} to {highest:g}, and white is {white}. {_RESCALE}")
    if white == 65535 and 0 < highest < 4096:
        _warn_of_dark_images()


@cache
def _warn_of_dark_images() -> None:
    log.warning(
        "A 16-bit image has no value above 4095, so it is read as nearly black. "
        "If your images hold 12-bit data, multiply their values by 16."
    )
