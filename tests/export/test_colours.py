"""A card's code sees the colours that vtssl does."""

import struct

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms
from published import pictures

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.workflows.export import export

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SWAPPED = SRGB.replace(b"rXYZ", b"----").replace(b"gXYZ", b"rXYZ").replace(b"----", b"gXYZ")


def nearly_srgb():
    (start,) = struct.unpack_from(">I", SRGB, SRGB.index(b"rXYZ") + 4)
    (x,) = struct.unpack_from(">i", SRGB, start + 8)
    return SRGB[: start + 8] + struct.pack(">i", x + 30) + SRGB[start + 12 :]


@pytest.fixture
def paths(tmp_path):
    picture, turned = pictures()[0], Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    faded = Image.merge("RGBA", [*picture.split(), picture.getchannel("G")])
    files = {
        "profile.jpg": (picture, {"icc_profile": SWAPPED, "exif": turned}),
        "nearly-srgb.png": (picture, {"icc_profile": nearly_srgb()}),
        "damaged.jpg": (picture, {"icc_profile": b"damaged"}),
        "faded.png": (faded, {"icc_profile": SWAPPED}),
        "grey-faded.png": (faded.convert("LA"), {}),
        "palette.gif": (picture.quantize(8), {"transparency": 2}),
        "keyed.png": (picture, {"transparency": picture.getpixel((9, 9))}),
        "cmyk.jpg": (picture.convert("CMYK"), {}),
        "deep.png": (Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 250), {}),
    }
    for name, (image, options) in files.items():
        image.save(tmp_path / name, **options)
    pillow_heif.from_pillow(picture).save(tmp_path / "PHONE.HEIC", icc_profile=SWAPPED, exif=turned.tobytes())
    return [tmp_path / name for name in (*files, "PHONE.HEIC")]


@pytest.mark.parametrize("kind", ["timm", "original", "sentence-transformers"])
def test_a_card_applies_profiles_and_transparency(kind, paths, trained, aligned, tmp_path, monkeypatch):
    model = vtssl.load(run := trained if kind == "timm" else aligned("clip"))
    export(run, kind, tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out")
    exec((tmp_path / "out/README.md").read_text().split("```python")[1].split("```")[0], card := {})
    if kind == "timm":
        found, expected = card["encode_images"](paths)[0], model.encode_images(paths)
    else:
        found, expected = card["similarity"](paths, ["a dog"]), model.similarity(paths, ["a dog"])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    for path in paths:
        np.testing.assert_array_equal(card["open_image"](path), decode(path), err_msg=path.name)
