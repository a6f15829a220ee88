"""HEIC, as phones and cameras write it."""

import io
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
# By the codes of ITU-T H.273: x and y of red, green and blue in BT.2020 and Display P3, and the curves for HDR.
_WIDE = {9: (0.708, 0.292, 0.170, 0.797, 0.131, 0.046), 12: (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)}
_HDR = {16: "PQ", 18: "HLG"}
_D65 = (0.3127, 0.3290)


def open_heif(content: bytes) -> Image.Image | None:
    """The primary image, or None for another format. libheif turns it upright, and pi-heif resets EXIF's turn."""
    if content[4:8] != b"ftyp":
        return None
    # All the brands, since an AVIF may have the same first one.
    header = content[8 : min(int.from_bytes(content[:4]), 256)]
    if not _BRANDS & {header[start : start + 4] for start in range(0, len(header), 4)}:
        return None
    from pi_heif import HeifImageFile

    # Not registered with Pillow, which would change what `Image.open` does in the caller's program.
    return HeifImageFile(io.BytesIO(content))


def coded_profile(codes: dict[str, Any] | None) -> bytes | None:
    """The ICC profile for a HEIC that gives its colours as codes (nclx). None if they are sRGB's or near them."""
    if not codes:
        return None
    if curve := _HDR.get(codes["transfer_characteristics"]):
        raise ValueError(f"it is HDR, with the {curve} curve. Export it from a photo editor as an sRGB JPEG")
    return _profile(_WIDE[codes["color_primaries"]]) if codes["color_primaries"] in _WIDE else None


@cache
def _profile(primaries: tuple[float, ...]) -> bytes:
    levels = np.linspace(0, 1, 1024, dtype=np.float32)
    srgb_curve = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile("rgb", whitepoint=_D65, primaries=primaries, transferfunction=srgb_curve)
