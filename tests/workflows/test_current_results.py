"""A result, a probe and a model card are of the weights and the images that they say."""

import csv
import json
import shutil
from contextlib import chdir

import pytest
import yaml
from manifests import as_csv
from photos import adapted, label, manifest
from PIL import Image, ImageOps
from published import shaken
from stand_in_hub import stand_in_hub
from transformers import AutoModel

import vtssl
from vtssl.errors import InputError
from vtssl.storage.runs import Run
from vtssl.workflows import evaluate as workflow


@pytest.fixture
def data(tmp_path):
    sets = {"train": range(30), "val": range(30, 54)}
    return {f"data.{name}": manifest(tmp_path / f"{name}.csv", numbers, labels=True) for name, numbers in sets.items()}


@pytest.fixture
def mine(aligned, tmp_path):
    return shutil.copytree(aligned("siglip"), tmp_path / "mine")


def change_weights(folder):
    shaken(AutoModel.from_pretrained(folder)).save_pretrained(folder)


def invert(folder, numbers):
    for file in (folder / f"photos/{number}.png" for number in numbers):
        ImageOps.invert(Image.open(file)).save(file)


def recalls(done):
    return [[cell["value"] for cell in row["runs"]] for row in json.loads(done.out) if row["metric"] == "mean_recall"]


def accuracy(done):
    return sum(row["label"] == label(30 + n) for n, row in enumerate(json.loads(done.out))) / 24


def test_an_evaluation_that_training_overtakes_is_never_shown_as_the_new_models(
    mine, data, command, monkeypatch, tmp_path
):
    run, load = adapted(mine, tmp_path / "run", data), workflow.load

    def overtaken(*arguments):
        model = load(*arguments)
        adapted(mine, run, data | {"train.steps": 30})
        return model

    with monkeypatch.context() as patch:
        patch.setattr(workflow, "load", overtaken)
        assert "These results are of step 3" in command("evaluate", run).err
    assert Run(run).read_results()["retrieval"]["step"] == 3
    assert 'id="retrieval"' not in (run / "report.html").read_text()
    with pytest.raises(InputError, match="fitted to other weights"):
        vtssl.load(run).predict(data["data.val"])
    classified = command("classify", run, "--images", data["data.val"], "--json")
    compared, fresh = command("compare", run, mine, "--json"), vtssl.evaluate(run, out=tmp_path / "fresh")
    assert recalls(compared) == [[fresh["retrieval"]["mean_recall"], fresh["retrieval"]["start_mean_recall"]]]
    assert accuracy(classified) == pytest.approx(fresh["linear"]["top1"])


def test_a_replaced_model_loses_its_results_and_its_probe(mine, data, command, tmp_path):
    run, old = adapted(mine, tmp_path / "run", data), vtssl.evaluate(mine, data)
    shutil.rmtree(mine)
    assert command("export", run, "--format", "original", "--out", mine).code == 0
    assert command("report", "runs/mine").code == 0
    assert "are not shown" in (tmp_path / "runs/mine/report.html").read_text()
    new = vtssl.evaluate(run)
    assert accuracy(command("classify", "runs/mine", "--images", data["data.val"], "--json")) == new["linear"]["top1"]
    test = manifest(tmp_path / "test.csv", range(60, 80))
    found = recalls(command("compare", run, mine, "--data.val", test, "--json"))
    assert old["retrieval"]["mean_recall"] != new["retrieval"]["mean_recall"]
    assert found and all(first == second for first, second in found)
    assert all(first == second for first, second in recalls(command("compare", run, "runs/mine", "--json")))


def test_classify_fits_a_probe_again_whose_labels_have_changed(mine, data, command):
    def classes():
        done = command("classify", "runs/mine", "--images", data["data.val"], "--json")
        return set(json.loads(done.out)[0]["scores"]), "fitted again" in done.err

    vtssl.linear_eval(mine, data)
    names = {label(number) for number in range(30)}
    assert classes() == (names, False)
    for file in data.values():
        with file.open() as lines:
            rows = [row | {"label": f"new {row['label']}"} for row in csv.DictReader(lines)]
        as_csv(file, rows)
    assert [classes(), classes()] == [({f"new {name}" for name in names}, again) for again in (True, False)]


def test_results_on_other_pixels_are_computed_again(mine, data, command, tmp_path):
    first = adapted(mine, tmp_path / "first", data)
    second = shutil.copytree(first, tmp_path / "second")
    before = vtssl.evaluate(first)["retrieval"]["mean_recall"]
    invert(tmp_path, range(30, 54))
    after = vtssl.evaluate(second)["retrieval"]["mean_recall"]
    assert command("report", first).code == 0 and 'id="retrieval"' not in (first / "report.html").read_text()
    assert before != after and recalls(command("compare", first, second, "--json")) == [[after, after]]
    assert 'id="other-data"' not in (first / "report.html").read_text()


def test_current_results_are_not_computed_again_even_without_their_data(mine, data, command, monkeypatch, tmp_path):
    run = adapted(mine, tmp_path / "run", data)
    expected = recalls(command("compare", run, mine, "--json"))
    monkeypatch.setattr(workflow, "_evaluate", lambda *_, **__: pytest.fail("It was evaluated again."))
    assert recalls(command("compare", run, mine, "--json")) == expected
    for file in data.values():
        file.unlink()
    assert recalls(command("compare", run, "runs/mine", "--json")) == expected
    assert command("report", run).code == 0 and 'id="retrieval"' in (run / "report.html").read_text()


def test_a_sweep_measures_again_on_changed_images(mine, data, command, tmp_path):
    settings = {"preset": "adapt", "init": str(mine), "train.steps": 0} | {k: str(v) for k, v in data.items()}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump({"settings": settings, "measure": ["retrieval.mean_recall"]}))

    def measured():
        assert command("sweep", "sweep.yaml", "--out", "sweep").code == 0
        return json.loads((tmp_path / "sweep/sweep.json").read_text())["rows"][0]["figures"]["retrieval.mean_recall"]

    def is_reported(figure):
        with chdir(tmp_path / "sweep"):
            assert command("report", ".").code == 0
        assert "cannot be known" not in (tmp_path / "sweep/report.html").read_text()
        return str(figure) in (tmp_path / "sweep/results.csv").read_text()

    assert is_reported(before := measured())
    invert(tmp_path, range(30, 54))
    assert not is_reported(before)
    assert before != measured() == vtssl.evaluate(mine, data)["retrieval"]["mean_recall"]


@pytest.mark.slow
def test_a_sweeps_curve_comes_back_with_an_image_that_was_missing(mine, data, command, tmp_path):
    settings = {
        "preset": "adapt",
        "init": str(mine),
        "train.epochs": 2,
        "train.schedule": "constant",
        "train.warmup": 0,
    }
    sweep = {"settings": settings | {k: str(v) for k, v in data.items()}, "measure": ["retrieval.mean_recall"]}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep | {"curve": [1]}))

    def curve():
        command("sweep", "sweep.yaml", "--out", "sweep")
        return [row["figures"] for row in json.loads((tmp_path / "sweep/sweep.json").read_text())["rows"]]

    before, aside = curve(), (tmp_path / "photos/30.png").rename(tmp_path / "aside")
    assert all(before) and [bool(figures) for figures in curve()] == [False, True]
    aside.rename(tmp_path / "photos/30.png")
    assert curve() == before


def test_a_run_records_the_commit_of_its_model_and_keeps_to_it(mine, data, command, tmp_path):
    with stand_in_hub(tmp_path / "hub") as hub:
        commit = hub.publish("shop/model", mine)
        before, run = vtssl.evaluate("shop/model", data), adapted("shop/model", tmp_path / "run", data)
        for folder in (run, tmp_path / "runs/model"):
            assert json.loads((folder / "run.json").read_text())["revisions"] == {"shop/model": f"shop/model@{commit}"}
        change_weights(mine)
        hub.publish("shop/model", mine)
        hub.new_process()
        classified = command("classify", "runs/model", "--images", data["data.val"], "--json")
        assert accuracy(classified) == pytest.approx(before["linear"]["top1"]) and "fitted again" not in classified.err
        assert vtssl.evaluate(f"shop/model@{commit}", data)["retrieval"]["weights"] == before["retrieval"]["weights"]
        assert vtssl.evaluate("shop/model", data)["retrieval"]["weights"] != before["retrieval"]["weights"]


@pytest.mark.parametrize(
    ("changes", "is_trained"),
    [({}, True), ({"train.keep": "best", "train.lr": 0.0}, False), ({"train.steps": 0}, False)],
)
def test_a_card_claims_training_only_for_weights_that_have_it(changes, is_trained, mine, data, command, tmp_path):
    run = adapted(mine.rename(tmp_path / "red\x1b[31m"), tmp_path / "run", data | changes)
    for name, given in {"whole": run, "alone": run / "model"}.items():
        assert command("export", given, "--format", "original", "--out", name).code == 0
        card = (tmp_path / name / "README.md").read_text()
        assert ("trained further" in card, ", trained." in card) == (is_trained, is_trained and name == "whole")
        assert vtssl.evaluate(run, report=False)["retrieval"]["weights"] in card and "\x1b" not in card
    assert ("starting weights of a run" in (tmp_path / "whole/README.md").read_text()) != is_trained
