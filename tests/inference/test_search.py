import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import vtssl
from vtssl.errors import InputError

TEXT = "a red circle"


def scores(results):
    assert [result["score"] for result in results] == sorted((result["score"] for result in results), reverse=True)
    return {result["image"]: result["score"] for result in results}


def expected(model, files):
    return pytest.approx(dict(zip(files, model.similarity(files, [TEXT])[:, 0].tolist(), strict=True)), abs=1e-5)


def test_the_command_and_the_method_rank_a_whole_folder_by_cosine(command, trained, model, photos, files):
    done = command("search", trained, "--images", photos, "--json", TEXT)
    assert scores(json.loads(done.out)) == expected(model, files)
    assert model.search(TEXT, photos) == json.loads(done.out)
    assert sorted(str(path) for path in photos.rglob("*") if path.is_file()) == files
    lines = command("search", trained, TEXT, "--images", photos, "--top", 2).out.splitlines()
    assert [line[8:] for line in lines] == [result["image"] for result in model.search(TEXT, photos, top=2)]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_published_model_searches_and_embeds(command, aligned, photos, files, kind):
    done = command("search", aligned(kind), "--images", photos, "--json", TEXT)
    assert scores(json.loads(done.out)) == expected(vtssl.load(aligned(kind)), files)
    assert command("embed", aligned(kind), "--images", photos, "--out", "z.npz", "--projected").code == 0
    assert len(np.load("z.npz")["features"]) == len(files)


def test_a_model_with_no_text_tower_searches_by_its_features(command, fine_tuned, photos, files):
    z = F.normalize(vtssl.load(fine_tuned).encode_images(files))
    done = command("search", fine_tuned, "--images", photos, "--json", "--like", files[2])
    assert scores(json.loads(done.out)) == pytest.approx(dict(zip(files, (z @ z[2]).tolist(), strict=True)), abs=1e-5)
    assert "--like" in command("search", fine_tuned, "--images", photos, TEXT).err


def test_only_new_and_changed_images_are_encoded(model, photos, files, encoded, monkeypatch):
    model.search(TEXT, photos)
    encoded.clear()
    monkeypatch.chdir(photos.parent)
    model.search("another text", photos.name)
    model.search(TEXT, files)
    assert not encoded
    shutil.copy(files[0], photos / "new.jpg")
    Image.new("RGB", (40, 40), "red").save(files[1], "JPEG")
    Path(files.pop()).unlink()
    assert scores(model.search(TEXT, photos)) == expected(model, [*files, str(photos / "new.jpg")])
    assert sorted(map(str, encoded)) == sorted([files[1], str(photos / "new.jpg")])


def test_a_change_of_weights_in_memory_is_noticed(model, photos, files, encoded):
    model.search(TEXT, photos)
    for weights in (next(model.image_tower.parameters()), next(model.head.parameters()), model.image_tower.mean):
        weights.data.mul_(1.5)
        assert scores(model.search(TEXT, photos)) == expected(model, files)
    assert len(encoded) == 4 * len(files)


def test_unreadable_images_are_named_every_time_and_left_out(command, trained, photos, files):
    (photos / "broken.jpg").write_text("no image")
    (photos / "gone.jpg").symlink_to("nowhere")
    for _ in range(2):
        done = command("search", trained, "--images", photos, "--json", TEXT)
        assert sorted(scores(json.loads(done.out))) == files
        assert "broken.jpg is not in a known image format" in done.err and "gone.jpg is missing" in done.err


def test_lists_may_mix_paths_and_pil_images(model, files, encoded):
    with Image.open(files[1]) as image:
        found = model.search(like=image, images=[Path(files[0]), image])
        assert found[0]["image"] is image and found[0]["score"] == pytest.approx(1) and found[1]["image"] == files[0]
        model.search(TEXT, [image.copy()])
    assert len(encoded) == 2
    assert model.search(TEXT, []) == []


def test_one_image_and_a_coco_layout(model, scenes, files):
    assert scores(model.search(TEXT, files[0])) == expected(model, files[:1])
    assert len(model.search(TEXT, scenes, top=1000)) == 72 + 24
    assert len(model.search(TEXT, scenes / "annotations/captions_val2017.json", top=1000)) == 24


def test_a_manifest_gives_each_image_once_by_a_path_that_opens(command, trained, model, photos):
    Path("list.csv").write_text("shot\ntop.jpg\ntest/c.jpg\ntop.jpg\n")
    reading = ["--data.images", photos, "--data.image_column", "shot"]
    done = command("search", trained, "--images", "list.csv", "--json", TEXT, *reading)
    found = json.loads(done.out)
    assert len(found) == 2 and all(Path(result["image"]).is_file() for result in found)
    assert "data.images" in command("search", trained, "--images", "list.csv", TEXT, *reading[2:]).err


@pytest.mark.parametrize("name", ["images.parquet", "images.tar"])
def test_images_inside_a_file_are_encoded_once(model, files, tmp_path, encoded, name):
    source = tmp_path / name
    if name.endswith(".tar"):
        with tarfile.open(source, "w") as tar:
            for number, file in enumerate(files):
                tar.add(file, f"{number}.jpg")
    else:
        cells = [{"path": f"{number}.jpg", "bytes": Path(file).read_bytes()} for number, file in enumerate(files)]
        pyarrow.parquet.write_table(pyarrow.table({"image": cells}), source)
    for _ in range(2):
        found = scores(model.search(TEXT, source))
        assert {file: found[f"{number}.jpg in {source}"] for number, file in enumerate(files)} == expected(model, files)
    assert len(encoded) == len(files)


def test_a_name_that_is_not_unicode(command, trained, photos, files):
    shutil.copy(files[0], odd := photos / os.fsdecode(b"caf\xe9.jpg"))
    assert str(odd) in scores(json.loads(command("search", trained, "--images", photos, "--json", TEXT).out))
    assert command("search", trained, "--images", photos, "--html", "page.html", TEXT).code == 0


def test_the_page_escapes_text_and_replaces_only_its_own(command, trained, photos, files):
    for query in (["<script>" * 1000], ["--like", files[0]], ["<b>bold</b>"]):
        assert command("search", trained, "--images", photos, "--html", "page.html", *query).code == 0
    page = Path("page.html").read_text()
    assert page.count("data:image/jpeg") == len(files) and "&lt;b&gt;bold" in page and "<i>" not in page
    Path("page.html").write_text("mine")
    assert command("search", trained, "--images", photos, "--html", "page.html", TEXT).code == 2
    assert Path("page.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my photos"], "either a text"),
        (["my photos", TEXT, "--like", "a.jpg"], "either a text"),
        (["my photos", " "], "is empty"),
        (["my photos", "--like", "a.jpg"], "a.jpg is missing"),
        (["my photos", TEXT, "--top", "0"], "at least 1"),
        (["my photos", TEXT, "--train.lr", "1"], "no effect"),
        (["empty", TEXT], "holds no image"),
        (["", TEXT], "--images is empty"),
        (["absent", TEXT], "does not exist"),
    ],
)
def test_mistakes_are_explained(command, trained, photos, arguments, message):
    Path("empty").mkdir()
    done = command("search", trained, "--json", "--images", *arguments)
    assert (done.code, done.out) == (2, "") and message in done.err


def test_features_that_are_not_finite_are_not_stored(model, photos, cache):
    next(model.image_tower.parameters()).data.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        model.search(TEXT, photos)
    assert not list(cache.rglob("keys"))


def test_a_cache_that_cannot_be_written_is_explained(model, photos, cache):
    cache.write_text("a file")
    with pytest.raises(InputError, match="VTSSL_CACHE"):
        model.search(TEXT, photos)
