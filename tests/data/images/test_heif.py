"""HEIC. pillow-heif writes the files, since pi-heif has no encoder."""

import io

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from vtssl.data.images import pixels
from vtssl.data.images.decoding import BadImage, HeldImage, decode, is_image_name

RED, BLUE = (200, 60, 40), (20, 120, 240)


def picture():
    image = Image.new("RGB", (96, 64), BLUE)
    image.paste(RED, (0, 0, 48, 32))
    return image


def heic(image, **options):
    whole = pillow_heif.from_pillow(image) if isinstance(image, Image.Image) else image
    whole.save(file := io.BytesIO(), quality=-1, chroma=444, **options)
    return HeldImage("a.heic", "a.heic", file.getvalue())


def close(found, expected):
    np.testing.assert_allclose(np.asarray(found, int), np.asarray(expected, int), rtol=0, atol=2)


def test_its_endings_are_known_in_either_case():
    assert all(map(is_image_name, ("IMG_1.HEIC", "a.heic", "a.heif", "DSC1.HIF")))


@pytest.mark.parametrize("orientation", [1, 2, 5, 6, 8])
def test_it_is_turned_once_though_the_file_and_its_exif_both_say_so(orientation):
    image = picture()
    image.getexif()[ExifTags.Base.Orientation] = orientation
    stored = heic(picture(), exif=image.getexif().tobytes())
    assert orientation == 1 or b"irot" in stored.data or b"imir" in stored.data
    close(decode(stored), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_ten_bits_become_eight(mode):
    image = picture().convert(mode)
    deep = pillow_heif.from_bytes(f"{mode};16", image.size, (np.asarray(image, np.uint16) * 257).tobytes())
    stored = heic(deep)
    assert pillow_heif.open_heif(stored.data).info["bit_depth"] == 10
    close(decode(stored), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGBA", "RGBa"])
def test_it_is_laid_on_white(mode):
    image = Image.new("RGBA", (64, 64), (*RED, 128)).convert(mode)
    close(decode(heic(pillow_heif.from_bytes(mode, image.size, image.tobytes()))).getpixel((9, 9)), (227, 157, 147))


def test_colours_are_converted_from_a_profile_or_from_codes():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")
    close(decode(heic(picture(), icc_profile=swapped)).getpixel((9, 9)), (60, 200, 40))
    # Display P3 to sRGB by the matrix of CSS Color 4.
    in_p3 = heic(picture(), color_primaries=12, transfer_characteristics=13)
    close(decode(in_p3).getpixel((9, 9)), (217, 42, 23))
    with pytest.raises(BadImage, match=r"HDR, with the PQ curve\. Export"):
        decode(heic(picture(), color_primaries=9, transfer_characteristics=16))


def test_the_primary_image_is_taken():
    both = pillow_heif.from_pillow(Image.new("RGB", (64, 64)))
    both.add_from_pillow(picture())
    close(decode(heic(both, primary_index=1)), picture())


def test_a_cut_file_and_one_too_large_are_refused(monkeypatch):
    stored = heic(picture())
    for length in (40, -20):
        with pytest.raises(BadImage, match="cannot be read"):
            decode(stored._replace(data=stored.data[:length]))
    monkeypatch.setattr(pixels, "MAX_PIXELS", 1000)
    with pytest.raises(BadImage, match="has more than"):
        decode(stored)


def test_an_avif_with_the_brand_that_both_share_is_still_read():
    picture().save(file := io.BytesIO(), "AVIF")
    assert decode(HeldImage("a", "a", file.getvalue().replace(b"ftypavif", b"ftypmif1"))).size == (96, 64)
