"""Colour of more than 8 bits, and TIFFs in planes or with further bands."""

import io
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

import vtssl
from vtssl.data.images import pixels
from vtssl.data.images.decoding import HeldImage, decode

COLOURS = np.repeat([[[200, 60, 40]] * 4 + [[20, 120, 255]] * 4], 6, axis=0)


def tiff(values, photometric="rgb", planes=False, **options):
    values, layout = (np.moveaxis(values, -1, 0), "separate") if planes else (values, "contig")
    tifffile.imwrite(file := io.BytesIO(), values, photometric=photometric, planarconfig=layout, **options)
    return file.getvalue()


WRITERS = {
    "tiff": tiff,
    "tiff in planes": lambda values: tiff(values, planes=True),
    "big-endian tiff": lambda values: tiff(values, byteorder=">"),
    "bigtiff in tiles": lambda values: tiff(values, planes=True, bigtiff=True, tile=(16, 16)),
    "lzw": lambda values: tiff(values, compression="lzw", predictor=True),
    "png": imagecodecs.png_encode,
    "ppm": lambda values: b"P6 8 6 65535\n" + values.astype(">u2").tobytes(),
    "plain ppm": lambda values: b"P3 8 6 65535\n" + " ".join(map(str, values.flat)).encode(),
    "jpeg 2000": lambda values: imagecodecs.jpeg2k_encode(values, reversible=True),
}


def decoded(content):
    return np.asarray(decode(HeldImage("sample", "memory", bytes(content))))


@pytest.mark.parametrize("kind", WRITERS)
def test_16_bit_colour_follows_the_rules_of_grey(kind, caplog):
    pixels._warn_of_dark_images.cache_clear()
    assert np.array_equal(decoded(WRITERS[kind]((COLOURS * 257).astype(np.uint16))), COLOURS)
    assert not caplog.text
    assert decoded(WRITERS[kind]((COLOURS * 16).astype(np.uint16))).max() == 15
    assert "multiply their values by 16" in caplog.text
    with pytest.raises(vtssl.Error, match="its values run from 20 to 255, and white is 65535"):
        decoded(WRITERS[kind](COLOURS.astype(np.uint16)))


def test_planes_give_the_pixels_that_pillow_reads_from_a_png():
    values = np.random.default_rng(0).integers(2**16, size=(6, 8, 3), dtype=np.uint16)
    assert np.array_equal(decoded(tiff(values, planes=True)), Image.open(io.BytesIO(imagecodecs.png_encode(values))))


def test_an_image_that_pillow_has_opened_is_read_alike_each_time():
    with Image.open(io.BytesIO(tiff((COLOURS * 257).astype(np.uint16), planes=True))) as image:
        assert np.array_equal(decode(image), COLOURS) and np.array_equal(decode(image), COLOURS)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize(("kind", "white"), [("u1", 255), ("u2", 65535), ("i4", 65535), ("f4", 1), ("f8", 1)])
def test_a_tiff_of_any_type_gives_its_colours_without_its_further_bands(kind, white, planes):
    values = (np.dstack([COLOURS, COLOURS * 0]) * white / 255).astype(kind)
    assert np.array_equal(decoded(tiff(values, planes=planes, extrasamples=["unspecified"] * 3)), COLOURS)


def test_12_bits_are_scaled_by_their_own_white():
    values = (COLOURS * 4095 / 255).round().astype(np.uint16)
    assert np.array_equal(decoded(imagecodecs.jpeg2k_encode(values, reversible=True, bitspersample=12)), COLOURS)


@pytest.mark.parametrize("write", [imagecodecs.png_encode, lambda values: tiff(values, extrasamples=["unassalpha"])])
def test_an_opaque_alpha_band_does_not_hide_low_values(write):
    with pytest.raises(vtssl.Error, match="from 20 to 255"):
        decoded(write(np.dstack([COLOURS, np.full((6, 8), 65535)]).astype(np.uint16)))


@pytest.mark.parametrize(
    ("bands", "write", "colour"),
    [
        ([0, 0, 255, 128], imagecodecs.png_encode, (127, 127, 255)),
        ([100, 128], imagecodecs.png_encode, (177, 177, 177)),
        ([100, 128], lambda values: tiff(values, "minisblack", extrasamples=["unassalpha"]), (177, 177, 177)),
        ([0, 0, 128, 128], lambda values: tiff(values, planes=True, extrasamples=["assocalpha"]), (127, 127, 255)),
        ([0, 255, 255, 0], lambda values: tiff(values, "separated", planes=True), (255, 0, 0)),
    ],
)
def test_transparency_and_inks_of_16_bits(bands, write, colour):
    assert decoded(write(np.full((4, 4, len(bands)), bands, np.uint16) * 257))[1, 1] == pytest.approx(colour, abs=1)


def test_a_deep_tiff_keeps_its_orientation_and_its_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"\x00\x02\x66\x66", b"\x00\x01\x00\x00")  # A gamma of 1 in place of 2.4.
    about = {"iccprofile": profile, "extratags": [(274, "H", 1, 6)]}
    shallow = decoded(tiff(COLOURS.astype(np.uint8), **about))
    assert shallow.shape == (8, 6, 3) and shallow[0, 0].tolist() != [200, 60, 40]
    assert np.array_equal(decoded(tiff((COLOURS * 257).astype(np.uint16), planes=True, **about)), shallow)


@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize(("bands", "kind"), [(2, "u1"), (3, "u2"), (4, "u1"), (13, "u2")])
def test_bands_of_no_known_colour_are_refused_with_their_number(bands, kind, planes):
    with pytest.raises(vtssl.Error, match=f"it has {bands} bands. Save .* or one as grey"):
        decoded(tiff(np.ones((6, 8, bands), kind), "minisblack", planes, compression="zlib"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["tiff in planes", "lzw", "png", "ppm", "jpeg 2000"])
@given(at=st.integers(0, 400), lost=st.sampled_from([0, 1, 4, 10**6]), added=st.binary(max_size=4))
def test_a_damaged_deep_image_gives_pixels_or_our_own_error(kind, at, lost, added):
    content = bytes(WRITERS[kind]((COLOURS * 257).astype(np.uint16)))
    with suppress(vtssl.Error):
        assert decoded(content[:at] + added + content[at + lost :]).shape[2] == 3
