"""`vtssl audit`, with a tiny CLIP that has never seen a colour: what it finds, it finds from the other pairs."""

import csv
import itertools
import json
import shutil

import numpy as np
import openpyxl
import pytest
import torch
from manifests import as_csv, captions_of, splits
from photos import COLOURS, adapted, label, photo
from PIL import Image

import vtssl
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Records
from vtssl.errors import InputError
from vtssl.storage.runs import Run
from vtssl.training.recall import PairFeatures
from vtssl.training.wrong_pairs import chosen_to_leave_out

MARKUP = "=<b>{{ 7*7 }}</b><script>document.title='run'</script>" + "W" * 80
WRONG = list(range(0, 240, 12))


def rows(wrong):
    return [
        {"image": f"{n}.png", "caption": f"a {label(n + (n in wrong))} picture", "label": label(n + (n == 5))}
        | {"sku": f"p{n}", "<i>note": MARKUP}
        for n in range(240)
    ]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    for n in range(240):
        photo(n).save(folder / f"{n}.png")
    photo(1).resize((192, 128)).save(folder / "again.png")
    more = [rows(WRONG)[1] | {"image": name} for name in ("again.png", "gone.png")]
    return as_csv(folder / "shop.csv", [*rows(WRONG), *more])


def table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_it_ranks_every_pair_and_changes_no_file(shop, aligned, command, tmp_path):
    before = {path: path.read_bytes() for path in shop.parent.iterdir()}
    done = command("audit", aligned("clip"), "--data.train", shop, "--json")
    found = json.loads(done.out)
    assert len(found) == 241 and "gone.png" in done.err
    assert [own["score"] for own in found] == sorted((own["score"] for own in found), reverse=True)
    assert {(own["image"], own["row"]) for own in found[:20]} == {(f"{n}.png", n + 2) for n in WRONG}
    assert {own["better_caption"] for own in found[:20]} == {"a red picture"}
    assert {own["image"]: own["likelier_label"] for own in found if own["likelier_label"]} == {"5.png": "blue"}
    assert {own["image"]: own["copy_of"] for own in found if own["copy_of"]} == {"again.png": "1.png"}
    assert found[0]["fields"]["<i>note"] == MARKUP
    listed = table(tmp_path / "audits/shop/pairs.csv")
    assert [row["image"] for row in listed] == [own["image"] for own in found]
    assert listed[0]["your <i>note"] == f"'{MARKUP}"
    assert before == {path: path.read_bytes() for path in shop.parent.iterdir()}


def test_marked_pairs_are_left_out_and_marks_are_never_overwritten(shop, aligned, command, tmp_path, caplog):
    assert command("audit", aligned("clip"), "--data.train", shop).code == 0
    listed = table(marks := tmp_path / "audits/shop/pairs.csv")
    for row, mark in zip(listed, ["x", " Yes", "no"], strict=False):
        row["leave_out"] = mark
    as_csv(marks, listed[::-1], delimiter=";")
    book = openpyxl.Workbook()
    for cells in [listed[0], *(row.values() for row in listed)]:
        book.active.append(list(cells))
    book.save(tmp_path / "marks.xlsx")
    for path in (marks, tmp_path / "marks.xlsx"):
        assert captions_of(shop).keys() - captions_of(shop, leave_out=str(path)) == {row["image"] for row in listed[:2]}
    captions_of(shop, leave_out=str(marks), caption_template="the {caption}")
    assert "None of the 2 pairs" in caplog.text
    marked = marks.read_bytes()
    assert command("audit", aligned("clip"), "--data.train", shop, "--data.leave_out", marks).code == 0
    assert len(table(tmp_path / "audits/shop-2/pairs.csv")) == 239
    assert command("audit", aligned("clip"), "--data.train", shop, "--out", marks.parent).code == 2
    assert marks.read_bytes() == marked
    with pytest.raises(InputError, match=r"row 2: leave_out is 'maybe'"):
        captions_of(shop, leave_out=str(as_csv(marks, [listed[0] | {"leave_out": "maybe"}])))


def test_a_model_that_has_trained_on_the_pairs_does_not_judge_them(shop, aligned, command, tmp_path):
    run = adapted(aligned("clip"), tmp_path / "run", {"data.train": shop})
    by_run, by_start = (command("audit", model, "--data.train", shop, "--json") for model in (run, aligned("clip")))
    assert json.loads(by_run.out) == json.loads(by_start.out) and "What it started from judges them" in by_run.err
    alone = command("audit", shutil.copytree(run / "model", tmp_path / "alone"), "--data.train", shop)
    assert alone.code == 2 and "Name the model that it started from" in alone.err


def test_labels_alone_are_audited(shop, aligned, command, tmp_path):
    path = as_csv(tmp_path / "m.csv", [{key: row[key] for key in ("image", "label")} for row in rows([])])
    found = json.loads(
        command("audit", aligned("clip"), "--data.train", path, "--data.images", shop.parent, "--json").out
    )
    assert (found[0]["image"], found[0]["labels"], found[0]["score"] > 0.9) == ("5.png", ["red"], True)


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Pictures in eight colours, and a function that lists them with so many tenths of the captions on another row."""
    folder, tints = tmp_path_factory.mktemp("tinted"), list(itertools.product((10, 190), repeat=3))
    for n in range(324):
        grey = np.asarray(photo(3 * n))[..., 1:2]
        Image.fromarray((grey / 4 + tints[n % 8]).clip(0, 255).astype(np.uint8)).save(folder / f"{n}.png")

    def listed(tenths):
        named = ((n + 1 + n // 10 % 7 if n % 10 < tenths else n) % 8 for n in range(324))
        captions = (" ".join(list(COLOURS)[own >> place & 1] for place in range(3)) for own in named)
        return as_csv(folder / f"{tenths}.csv", [{"image": f"{n}.png", "caption": c} for n, c in enumerate(captions)])

    return listed


def test_pretrain_leaves_clean_pairs_alone(tinted, aligned, tmp_path, caplog):
    run = adapted(aligned("clip"), tmp_path / "run", {"data.train": tinted(0), "train.batch_size": 128})
    assert "look wrong" not in caplog.text and not Run(run).read_launch().wrong_pairs


@pytest.mark.parametrize("drops", [False, True])
def test_pretrain_says_when_many_pairs_look_wrong_and_resumes_without_them(drops, tinted, aligned, tmp_path, caplog):
    settings = {"data.train": tinted(2), "train.batch_size": 128, "train.drop_wrong_pairs": drops}
    run = adapted(aligned("clip"), tmp_path / "run", settings)
    assert "Many pairs look wrong" in caplog.text and f"vtssl audit {aligned('clip')}" in caplog.text
    listed = splits(tinted(2), val_share=None).train
    left_out = [int(name[:-4]) for name in listed.select(~vtssl.load(run).trained_on.has(listed)).names]
    assert len(left_out) == len(Run(run).read_launch().wrong_pairs)
    wrong = sum(n % 10 < 2 for n in left_out)
    assert len(left_out) > 35 if drops else not left_out
    assert wrong >= 0.85 * len(left_out)
    longer = vtssl.load(adapted(aligned("clip"), run, settings | {"train.steps": 5}))
    assert (longer.step, longer.trained_on.has(listed).sum()) == (5, len(listed) - len(left_out))


def test_validation_can_keep_pairs_that_only_look_wrong():
    """Validation is of one kind of pair alone, and the audit is made to suspect all of that kind."""
    generator = torch.Generator().manual_seed(0)
    maps = torch.linalg.qr(torch.randn(16, 16, generator=generator))[0]

    def features(usual, rare):
        z = torch.randn(usual + rare, 16, generator=generator)
        z[:usual, 8:], z[usual:, :8] = 0, 0
        rows = torch.arange(len(z))
        records = Records("", (Record(StoredImage(str(n), ""), ["a"]) for n in range(len(z))))
        return PairFeatures(z, z @ maps, rows.repeat(2, 1).T, rows, records)

    config, train = vtssl.Config.load("adapt"), features(300, 100)
    for suspected, is_left_out in ((np.arange(400) >= 300, False), (np.arange(400) < 20, True)):
        assert bool(chosen_to_leave_out(train, suspected, features(0, 100), config)) == is_left_out


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_shows_pictures_and_markup_as_typed(width, browser, shop, aligned, command, tmp_path):
    path = as_csv(tmp_path / "<i>m.csv", [*rows(WRONG)[:60], rows([])[1] | {"image": "again.png", "caption": MARKUP}])
    command("audit", aligned("clip"), "--data.train", path, "--data.images", shop.parent, "--out", "found")
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto((tmp_path / "found/audit.html").as_uri())
    page.locator("summary").first.click()
    assert MARKUP in page.inner_text("#copies") and MARKUP[:60] in page.inner_text("#pairs .columns")
    assert "row 62" in page.inner_text("#copies") and page.title() == "Audit of <i>m.csv · vtssl"
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") > 60
    assert page.evaluate("document.documentElement.scrollWidth") <= width
