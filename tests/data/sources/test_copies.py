"""Pictures that were saved again are copies, and pictures that only look alike are not."""

import io
import json
import os

import numpy as np
import pytest
from photos import manifest, photo
from PIL import Image, ImageDraw

from vtssl.data.images.decoding import decode
from vtssl.data.sources import copies, digests
from vtssl.data.sources.splits import Splits
from vtssl.registry import Needs
from vtssl.settings.sections import Data

SAVED_AGAIN = {
    "png": lambda image, path: image.save(f"{path}.png", compress_level=1),
    "quality 70": lambda image, path: image.save(f"{path}.jpg", quality=70),
    "half": lambda image, path: image.resize((image.width // 2, image.height // 2)).save(f"{path}.jpg"),
}


def splits_of(folder, **settings):
    return Splits(Data(train=str(folder), **settings), Needs(images=True))


def pictures(folder):
    return splits_of(folder, val_share=0).train.first_copies().tolist()


def page(number, size=(1240, 1754)):
    ImageDraw.Draw(image := Image.new("RGB", size, "white")).text((120, 200), f"Part no. {number}", fill="black")
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_twins_stay_on_one_side(way, tmp_path):
    for number in range(30):
        photo(number).save(tmp_path / f"{number}_a.jpg", quality=95)
        SAVED_AGAIN[way](Image.open(tmp_path / f"{number}_a.jpg"), tmp_path / f"{number}_b")
    splits = splits_of(tmp_path, val_share=0.4)
    train, val = ({name.partition("_")[0] for name in side.names} for side in (splits.train, splits.val))
    assert (len(train), len(val), len(splits.train), len(splits.val)) == (18, 12, 36, 24)


def test_all_of_many_versions_are_one_picture(tmp_path):
    for quality in range(60, 96, 6):
        photo(0).save(tmp_path / f"{quality}.jpg", quality=quality)
        photo(0).resize((48, 32)).save(tmp_path / f"{quality}-half.jpg", quality=quality)
    assert set(pictures(tmp_path)) == {0}


@pytest.mark.parametrize(("count", "size"), [(10, (1240, 1754)), (100, (620, 877))], ids=["compared", "a crowd"])
def test_white_pages_with_a_number_are_different_pictures(count, size, tmp_path):
    for number in range(count):
        (tmp_path / f"{number:03d}.jpg").write_bytes(page(number, size))
    assert pictures(tmp_path) == list(range(count))


def test_files_that_differ_in_one_byte_have_different_digests(tmp_path):
    for number, byte in enumerate(b"ab"):
        (tmp_path / f"{number}.jpg").write_bytes(page(1) + bytes([byte]) + bytes(5000))
    assert len(set(splits_of(tmp_path, val_share=0).train.digests)) == 2


def test_a_small_mark_another_colour_and_other_noise_make_other_pictures(tmp_path):
    ImageDraw.Draw(marked := photo(0, (400, 300))).text((20, 20), "7", fill="white")
    images = [photo(0, (400, 300)), marked, photo(0, (400, 300)).convert("L")]
    images += [Image.new("RGB", (40, 40), (level, 9, 9)) for level in (200, 201)]
    noise = np.random.default_rng(0).integers(120, 130, size=(2, 64, 64, 3), dtype=np.uint8)
    for number, image in enumerate([*images, *map(Image.fromarray, noise)]):
        image.save(tmp_path / f"{number}.png")
    assert pictures(tmp_path) == list(range(7))


def test_the_search_is_paid_once_and_notices_a_replaced_file(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED", 0)
    for name, number in {"a.bmp": 0, "b.bmp": 1, "c.png": 0}.items():
        photo(number).save(tmp_path / name)
    assert pictures(tmp_path) == [0, 1, 0]
    with monkeypatch.context() as patch:
        for module, name in ((digests, "digest_of"), (digests, "sketch"), (copies, "are_twins")):
            patch.setattr(module, name, lambda *_: pytest.fail("It was computed again."))
        assert pictures(tmp_path) == [0, 1, 0]
    before = (tmp_path / "a.bmp").stat()
    (tmp_path / "b.bmp").replace(tmp_path / "a.bmp")
    os.utime(tmp_path / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pictures(tmp_path) == [0, 1]


@pytest.mark.parametrize("damage", ["garbage", "no folder"])
def test_the_search_needs_no_cache(damage, tmp_path, monkeypatch):
    (tmp_path / "images.sqlite").write_text("garbage" * 1000)
    monkeypatch.setenv("VTSSL_CACHE", str(tmp_path if damage == "garbage" else tmp_path / "images.sqlite"))
    (folder := tmp_path / "pictures").mkdir()
    for name in ("a.png", "b.jpg"):
        photo(0).save(folder / name)
    assert pictures(folder) == [0, 0]


def test_check_data_names_a_twin_in_another_split(command, tmp_path):
    train, val = manifest(tmp_path / "train.csv", range(4)), manifest(tmp_path / "val.csv", [7, 8])
    photo(2).resize((48, 32)).save(tmp_path / "photos/8.png")
    done = command("check-data", "--config", "simclr", "--data.train", train, "--data.val", val, "--json")
    (problem,) = json.loads(done.out)["problems"]
    assert (problem["kind"], problem["image"]) == ("in_both_splits", "photos/8.png")
    assert "the same picture as the train set's photos/2.png" in problem["message"]


@pytest.mark.real_data
@pytest.mark.parametrize("way", SAVED_AGAIN)
def test_real_photographs_stay_with_their_twins(way, real_data, tmp_path):
    for number, file in enumerate(sorted((real_data / "coco-mini/train2017").iterdir())[:200]):
        (tmp_path / f"{number:03d}_a.jpg").symlink_to(file)
        SAVED_AGAIN[way](decode(file), tmp_path / f"{number:03d}_b")
    first = np.array(pictures(tmp_path))
    assert first[::2].tolist() == list(range(0, 400, 2))
    assert np.mean(first[1::2] == first[::2]) >= 0.98
