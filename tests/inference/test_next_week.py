"""A catalogue that changes: filters and groups in a search, the index's upkeep, and the Parquet file."""

import csv
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import vtssl
from vtssl.inference.index import open_index

COLOURS = ["Red", "Blue", "Green"]


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture
def rows(scenes, tmp_path):
    """Ten products with two images each."""
    (tmp_path / "shop").mkdir()
    for number, path in enumerate(sorted((scenes / "val2017").iterdir())[:20]):
        shutil.copy(path, tmp_path / "shop" / f"{number}.jpg")
    return [
        {
            "sku": f"P{n // 2}",
            "image": f"{n}.jpg",
            "title": f"thing {n // 2}",
            "Colour": COLOURS[n // 2 % 3],
            "size": n % 2,
        }
        for n in range(20)
    ]


@pytest.fixture
def catalogue(rows, tmp_path):
    return write(tmp_path / "shop/catalogue.csv", rows)


def stored(model):
    return (open_index(model.embedder()).folder / "embeddings.f32").stat().st_size // (4 * 8)


def test_a_group_appears_once_with_its_best_image(model, rows, catalogue):
    by_image = {hit["image"]: hit["score"] for hit in model.search("a star", catalogue.parent, 20)}
    best = {}
    for row in rows:
        best[row["sku"]] = max(best.get(row["sku"], -1), by_image[str(catalogue.parent / row["image"])])
    expected = sorted(best.items(), key=lambda item: -item[1])
    assert [(hit["fields"]["sku"], hit["score"]) for hit in model.search("a star", catalogue, 20)] == expected
    assert len(model.search("a star", catalogue, 4)) == 4
    by_title = write(catalogue.with_name("titles.csv"), [{"image": r["image"], "title": r["title"]} for r in rows])
    assert [len(model.search("a star", by_title, 20, grouped=grouped)) for grouped in (True, False)] == [10, 20]


def test_groups_can_be_turned_off_and_a_placeholder_joins_none(trained, model, rows, catalogue, command):
    done = command("search", trained, "--images", catalogue, "a", "--top", 99, "--json", "--data.group_column", "null")
    assert len(json.loads(done.out)) == 20
    single = [row | {"sku": f"P{n}"} for n, row in enumerate(rows)]
    write(catalogue, single[1:] + [row | {"image": "0.jpg"} for row in single[1:]])
    assert len(model.search("a star", catalogue, 99)) == 19


def test_where_takes_any_of_a_columns_values_and_all_of_the_columns(trained, catalogue, command, encoded):
    def found(*conditions):
        flags = [word for condition in conditions for word in ("--where", condition)]
        done = command("search", trained, "--images", catalogue, "a star", "--json", *flags)
        return sorted((hit["fields"]["Colour"], hit["fields"]["size"]) for hit in json.loads(done.out))

    assert found(" colour = RED", "size=1.0") == [("Red", "1")] * 4
    assert len(encoded) == 4
    assert found("colour=blue", "Colour=Green", "size=0") == [("Blue", "0")] * 3 + [("Green", "0")] * 3
    assert found("colour=") == []


def test_an_image_in_several_rows_is_found_by_any_and_shows_that_row(model, rows, catalogue):
    write(catalogue, [rows[0] | {"size": size} for size in "SML"] + [rows[2] | {"size": ""}])
    assert [hit["fields"]["size"] for hit in model.search("a", catalogue, where={"size": "m"})] == ["M"]
    assert [hit["fields"]["sku"] for hit in model.search("a", catalogue, where={"size": ""})] == ["P1"]


@pytest.mark.parametrize(
    ("condition", "code", "message"),
    [
        ("color=Red", 2, "Did you mean Colour?"),
        ("colour", 2, "as in colour=Red"),
        ("size>=1", 2, "as in colour=Red"),
        ("colour=Reed", 0, "Did you mean red?"),
    ],
)
def test_a_filter_that_cannot_match_says_why(condition, code, message, trained, catalogue, command):
    done = command("search", trained, "--images", catalogue, "a", "--where", condition)
    assert (done.code, done.out, message in " ".join(done.err.split())) == (code, "", True)


def test_a_folder_has_no_columns(model, photos):
    for images in (photos, list(photos.glob("*.jpg"))):
        with pytest.raises(vtssl.Error, match="no columns"):
            model.search("a", images, where={"colour": "red"})


def test_like_leaves_out_the_image_itself_but_not_its_copy(model, photos, tmp_path):
    copy = shutil.copy(photos / "top.jpg", photos / "copy.jpg")
    (tmp_path / "link.jpg").symlink_to(photos / "top.jpg")
    for like in (photos / "top.jpg", tmp_path / "link.jpg", Image.open(photos / "top.jpg")):
        found = [hit["image"] for hit in model.search(images=photos, like=like)]
        assert (found[0], len(found), str(photos / "top.jpg") in found) == (str(copy), 6, False)


@pytest.mark.parametrize("flags", [["--projected"], []])
def test_after_changes_the_index_and_the_file_equal_fresh_ones(
    flags, trained, model, rows, catalogue, scenes, command, encoded, monkeypatch, tmp_path
):
    def refreshed(out):
        assert command("embed", trained, "--images", catalogue, "--out", out, *flags).code == 0
        size = sum(file.stat().st_size for file in open_index(model.embedder()).folder.parent.glob("*/embeddings.f32"))
        return pq.read_table(out), size

    refreshed("vectors.parquet")
    shop, spare = catalogue.parent, sorted((scenes / "train2017").iterdir())
    for name, source in zip(("7.jpg", "8.jpg", "new.jpg"), spare, strict=False):
        shutil.copy(source, shop / name)
    (shop / "0.jpg").unlink()
    write(catalogue, [rows[5] | {"image": "new.jpg"}, *rows[3:-1], rows[-1] | {"Colour": "Pink"}])
    encoded.clear()
    table, size = refreshed("vectors.parquet")
    assert sorted(image.name for image in encoded) == ["7.jpg", "8.jpg", "new.jpg"]
    monkeypatch.setenv("VTSSL_CACHE", str(tmp_path / "empty"))
    fresh, fresh_size = refreshed("fresh.parquet")
    assert (size, table.schema.metadata) == (fresh_size, fresh.schema.metadata)
    assert table.drop_columns("embedding") == fresh.drop_columns("embedding")
    np.testing.assert_allclose(table["embedding"].to_pylist(), fresh["embedding"].to_pylist(), atol=1e-5)


def test_one_source_does_not_drop_what_another_has(model, rows, catalogue, photos, encoded):
    for source in (catalogue.parent, photos, catalogue):
        model.search("a", source)
    model.search("a", write(catalogue, rows[:4]))
    assert stored(model) == 26
    catalogue.unlink()
    shutil.rmtree(photos)
    (catalogue.parent / "19.jpg").unlink()
    encoded.clear()
    model.search("a", write(catalogue.with_name("next week.csv"), rows[:6]))
    assert stored(model) == 19
    assert len(model.search("a", catalogue.parent, 99)) == 19
    assert not encoded


def test_a_disk_that_is_away_keeps_its_embeddings(model, catalogue, photos, tmp_path):
    (tmp_path / "disk").mkdir()
    model.search("a", photos.rename(tmp_path / "disk/photos"))
    (tmp_path / "disk/photos").rename(tmp_path / "away")
    model.search("a", catalogue)
    assert stored(model) == 26


def test_a_manifests_images_on_a_disk_that_is_away_are_kept(model, rows, catalogue, photos, tmp_path):
    write(catalogue, [*rows, rows[0] | {"image": photos / "top.jpg"}])
    model.search("a", catalogue)
    photos.rename(tmp_path / "away")
    (catalogue.parent / "3.jpg").unlink()
    model.search("a", catalogue)
    assert stored(model) == 20


def test_parquet_has_the_columns_and_the_models_identity(trained, model, rows, catalogue, command):
    write(
        catalogue,
        [row | {"ID": n, "embedding": "=1+1"} for n, row in enumerate(rows)] + [rows[0] | {"image": "gone.jpg"}],
    )
    done = command("embed", trained, "--images", catalogue, "--projected", "--out", "V.PARQUET")
    table, paths = pq.read_table("V.PARQUET"), [str(catalogue.parent / row["image"]) for row in rows]
    assert "1 unreadable" in done.err
    assert table.column_names == [
        "id",
        "embedding",
        "sku",
        "title",
        "Colour",
        "size",
        "manifest_ID",
        "manifest_embedding",
    ]
    assert (table["id"].to_pylist(), table["Colour"].to_pylist()) == (paths, [row["Colour"] for row in rows])
    assert table.schema.field("embedding").type == pa.list_(pa.float32(), 8)
    np.testing.assert_allclose(table["embedding"].to_pylist(), model.encode_images(paths, projected=True), atol=1e-5)
    assert table.schema.metadata[b"model"].decode() == model.embedder().identity()


def test_texts_and_lists_go_to_parquet(trained, catalogue, command, tmp_path):
    (tmp_path / "queries.txt").write_text("a star\n\n犬\n")
    assert command("embed", trained, "--texts", "queries.txt", "--out", "q.parquet").code == 0
    assert pq.read_table("q.parquet")["id"].to_pylist() == ["a star", "犬"]
    entries = [{"image": "0.jpg", "tags": ["a", "b"]}, {"image": "1.jpg", "tags": "c"}, {"image": "2.jpg"}]
    catalogue.with_name("m.jsonl").write_text("\n".join(map(json.dumps, entries)))
    assert command("embed", trained, "--images", catalogue.with_name("m.jsonl"), "--out", "m.parquet").code == 0
    assert pq.read_table("m.parquet")["tags"].to_pylist() == [["a", "b"], ["c"], None]


def test_only_the_same_commands_own_file_is_replaced(trained, catalogue, command, tmp_path):
    words = ["embed", trained, "--out", "v.parquet", "--images"]
    assert command(*words, catalogue).code == 0
    twin = shutil.copytree(catalogue.parent, tmp_path / "other") / catalogue.name
    assert [command(*words, twin).code, command(*words, catalogue, "--projected").code] == [2, 2]
    table = pq.read_table("v.parquet")
    for other in (table.append_column("notes", table["sku"]), table.replace_schema_metadata()):
        pq.write_table(other, "v.parquet")
        assert (command(*words, catalogue).code, pq.read_table("v.parquet")) == (2, other)
    done = command("embed", trained, "--images", catalogue, "--out", "v.csv")
    assert (done.code, ".npz or .parquet" in " ".join(done.err.split()), (tmp_path / "v.csv").exists()) == (
        2,
        True,
        False,
    )
