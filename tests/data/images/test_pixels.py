"""Colour profiles, and images of more than 8 bits."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms

import vtssl
from vtssl.data.images import pixels
from vtssl.data.images.decoding import HeldImage, decode

# The colorants of each space in XYZ under D50, as rows of red, green and blue, and its gamma.
SRGB = [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]]
SPACES = {
    "Adobe RGB": ([[0.6097, 0.3111, 0.0195], [0.2053, 0.6257, 0.0609], [0.1492, 0.0632, 0.7446]], 2.2),
    "ProPhoto": ([[0.7977, 0.2880, 0.0], [0.1352, 0.7119, 0.0], [0.0313, 0.0001, 0.8249]], 1.8),
}
RED = np.array([200, 60, 40])


def profile(gamma, colorants=None):
    def xyz(values):
        return b"XYZ " + struct.pack(">4x3i", *(round(value * 65536) for value in values))

    curve, white = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256)), xyz([0.9642, 1, 0.8249])
    tags = {"wtpt": white} | {f"{channel}TRC": curve for channel in ("rgb" if colorants else "k")}
    tags |= {f"{channel}XYZ": xyz(row) for channel, row in zip("rgb", colorants or (), strict=False)}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table, body = table + struct.pack(">4sII", name.encode(), start + len(body), len(content)), body + content
    kind = b"mntr" + (b"RGB " if colorants else b"GRAY") + b"XYZ "
    return struct.pack(">I4xI12s12x4s28x12s48x", start + len(body), 0x02100000, kind, b"acsp", white[8:]) + table + body


def decoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return decode(HeldImage("sample", "memory", file.getvalue()))


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB")])
@pytest.mark.parametrize("space", SPACES)
def test_a_wide_gamut_colour_becomes_the_same_colour_in_srgb(space, kind, mode):
    (colorants, gamma), linear = SPACES[space], ((RED / 255 + 0.055) / 1.055) ** 2.4
    stored = (255 * (linear @ SRGB @ np.linalg.inv(colorants)) ** (1 / gamma)).round().astype(int)
    image = Image.new("RGB", (8, 8), tuple(stored))
    found = decoded(
        image.quantize() if mode == "P" else image.convert(mode), kind, icc_profile=profile(gamma, colorants)
    )
    assert np.abs(stored - RED).max() > 20
    assert found.getpixel((1, 1)) == pytest.approx(RED, abs=4)
    assert decode(found).getpixel((1, 1)) == found.getpixel((1, 1))


def test_a_linear_grey_is_brightened_and_srgb_is_left_bit_for_bit():
    assert decoded(Image.new("L", (4, 4), 55), "PNG", icc_profile=profile(1)).getpixel((0, 0)) == (128,) * 3
    noise = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for own in (srgb, b"junk", profile(1)):
        assert np.array_equal(decoded(Image.fromarray(noise), "PNG", icc_profile=own), noise)


@pytest.mark.parametrize(("values", "expected"), [((1023, 3071), [64, 191]), ((0, 4095), [0, 255])])
def test_a_tiff_of_12_bits_is_scaled_by_its_own_white(values, expected):
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    packed = (values[0] << 12 | values[1]).to_bytes(3) + b"\0"
    content = b"II*\0" + struct.pack("<I", 12) + packed + struct.pack("<H", len(tags)) + entries + bytes(4)
    assert np.asarray(decode(HeldImage("a.tif", "memory", content)))[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([-1000, -100], np.int32),
        ([-5, 30000], np.int32),
        ([63, 191], np.int32),
        ([0, 2**20], np.int32),
        ([63, 191], np.uint16),
        ([-0.4, 0.4], np.float32),
        ([0.5, 1.4], np.float32),
        ([0, 255], np.float32),
        ([0, 1e-4], np.float32),
    ],
)
def test_values_that_would_be_clipped_or_black_are_refused_with_the_remedy(values, kind):
    with pytest.raises(vtssl.Error, match=r"its values run from .* Rescale it"):
        decoded(Image.fromarray(np.array([values], dtype=kind)), "TIFF")


def test_a_few_floats_may_overshoot():
    values = np.append(np.linspace(0, 1, 98), [-0.1, 1.1]).astype(np.float32)
    assert np.asarray(decoded(Image.fromarray(values[None]), "TIFF"))[0, -3:, 0].tolist() == [255, 0, 255]


def test_12_bit_data_in_16_bits_is_said_to_be_dark_once(caplog):
    pixels._warn_of_dark_images.cache_clear()
    for _ in range(2):
        decoded(Image.new("I;16", (2, 2), 3071), "PNG")
    assert caplog.text.count("multiply their values by 16") == 1
