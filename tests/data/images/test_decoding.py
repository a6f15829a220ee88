import io
import json
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from manifests import captions_of, table
from PIL import Image, ImageOps
from support import column, tiny

import vtssl
from vtssl.data.images.decoding import HeldImage, decode


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(content):
    return decode(HeldImage("sample", "memory", content))


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("L", (4, 4), 90), "PNG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "TIFF", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 90 * 257), "PNG", {}, (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 * 257), "TIFF", {}, (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {"icc_profile": b"junk"}, (255, 0, 0)),
        (Image.new("L", (4, 4), 90), "PNG", {"exif": b"junk"}, (90, 90, 90)),
        (Image.new("I;16", (4, 4), 7), "PNG", {"transparency": 7}, (255, 255, 255)),
        (Image.new("RGB", (4, 4), (9, 80, 200)).quantize(), "GIF", {}, (9, 80, 200)),
        (Image.new("RGB", (4, 4), "red").quantize(), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 128)), "PNG", {}, (127, 127, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "PNG", {}, (255, 255, 255)),
    ],
)
def test_an_image_comes_out_as_a_viewer_shows_it(image, kind, options, colour):
    assert decoded(encoded(image, kind, **options)).getpixel((1, 1)) == pytest.approx(colour, abs=1)


def test_a_turned_photograph_is_upright_from_a_path_and_from_pillow(trained, tmp_path):
    upright, exif = Image.linear_gradient("L").resize((20, 40)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif)
    expected, *found = vtssl.load(trained).preprocess([upright, tmp_path / "a.png", Image.open(tmp_path / "a.png")])
    assert all(torch.equal(pixels, expected) for pixels in found)


NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP"])
@given(at=st.integers(0, 700), lost=st.sampled_from([0, 1, 4, 10**6]), added=st.binary(max_size=4))
def test_a_damaged_image_gives_pixels_or_our_own_error(kind, at, lost, added):
    content = encoded(NOISE, kind)
    with suppress(vtssl.Error):
        assert decoded(content[:at] + added + content[at + lost :]).mode == "RGB"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    content = encoded(NOISE, "PNG")
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(vtssl.Error, match="more than 150,000,000 pixels"):
        decoded(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_training_names_a_bad_image_and_stops_at_too_many(own_scenes, tmp_path, caplog):
    first, *others = sorted((own_scenes / "train2017").iterdir())
    first.write_bytes(encoded(NOISE, "JPEG")[:700])
    run = vtssl.pretrain(tiny(own_scenes, tmp_path / "one", {"train.steps": 9}))
    assert caplog.text.count(f"{first} cannot be read") == 1
    assert not any(column(run, "skipped"))
    assert vtssl.linear_eval(run)["unreadable_train_images"] == 1
    for image in others[:10]:
        image.unlink()
    with pytest.raises(vtssl.Error, match=r"data\.max_bad_share"):
        vtssl.pretrain(tiny(own_scenes, tmp_path / "many"))
    with pytest.raises(vtssl.Error, match="11 of the 72 images"):
        vtssl.linear_eval(run)


def test_check_data_lists_each_problem_by_file_and_row(own_scenes, tmp_path, command):
    folder = own_scenes / "train2017"
    a, b, c, d, e = list(captions_of(own_scenes))[:5]
    (folder / b).write_bytes((folder / b).read_bytes()[:200])
    (folder / d).write_bytes((folder / a).read_bytes())
    rows = {a: ["a star", "a star"], b: ["x"], c: [" ", "star " * 200], d: ["x"], "absent.png": ["x"]}
    train, val = table(folder / "train.csv", rows), table(folder / "val.csv", {e: ["x"], c: ["y"]})
    flags = ["check-data", "--config", "demo", "--data.train", train, "--data.val", val]
    found = json.loads(command(*flags, "--json").out)
    assert (found["images"], found["captions"], found["cut_captions"]) == (7, 9, 1)
    assert {(problem["kind"], problem["file"], problem["row"]) for problem in found["problems"]} == {
        ("duplicate_caption", str(train), "row 3"),
        ("broken_image", str(train), "row 4"),
        ("empty_caption", str(train), "row 5"),
        ("duplicate_image", str(train), "row 7"),
        ("missing_image", str(train), "row 8"),
        ("in_both_splits", str(val), "row 3"),
    }
    done = command(*flags)
    assert done.code == 1
    assert all(f"{p['file']}, {p['row']}: {p['message']}" in done.out for p in found["problems"])
    assert command("check-data", "--config", "demo", "--data.train", table(folder / "ok.csv", {a: ["x"]})).code == 0


@pytest.mark.real_data
def test_flickr8k_is_counted_as_listed_and_its_absent_images_are_summed_up(real_data, command):
    done = command("check-data", "--config", "demo", "--data.train", real_data / "formats/Flickr8k.token.txt")
    assert "8,092 images, 40,460 captions" in done.out
    assert "8,092 images are missing in all" in done.out
    assert done.out.count("is missing") == 3


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(NOISE.crop((0, 0, 24, 16)), kind, exif=exif)
    assert decoded(content).tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(content))).tobytes()
