"""What format 2 stored opens whole, resumes, and needs nothing encoded again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from manifests import as_csv
from photos import adapted
from stored_runs import HOME, as_indexed, pretrain_with_term, set_times
from support import metrics, serving

import vtssl
from vtssl.data.sampling.stream import StreamSampler
from vtssl.data.sources.shards.catalogue import catalogues
from vtssl.settings.sections import Source
from vtssl.workflows import sweep

STORED = Path(__file__).parent / "version-2"
EXPECTED = json.loads((STORED / "expected.json").read_text())
INPUTS = {"images": sorted((STORED / "images").iterdir()), "texts": EXPECTED["texts"]}
RUNS = list(EXPECTED["runs"])


@pytest.fixture
def home(tmp_path):
    """A copy of everything, whose settings and results name that copy."""
    home = shutil.copytree(STORED, tmp_path / "stored")
    for file in [*home.rglob("*.yaml"), *home.rglob("run.json"), *home.glob("**/eval/*.json")]:
        file.write_text(file.read_text().replace(str(HOME), str(home)))
    return home


def resume(name, home, command):
    words = [word.replace("{home}", str(home)) for word in EXPECTED["runs"][name]["command"]]
    assert pretrain_with_term(words) if name == "term" else command("pretrain", *words).code == 0


@pytest.mark.parametrize("name", RUNS)
def test_it_loads_to_the_same_features(name):
    model = vtssl.load(STORED / name)
    for kind, both in EXPECTED["runs"][name]["features"].items():
        for projected, expected in zip((False, True), both, strict=True):
            np.testing.assert_allclose(getattr(model, f"encode_{kind}")(INPUTS[kind], projected), expected, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in RUNS if name != "twins"])
def test_it_evaluates_to_the_same_results(name, home):
    stored = {file.stem: json.loads(file.read_text()) for file in home.glob(f"{name}/eval/*.json")}
    results = vtssl.evaluate(home / name, report=False)
    assert results.keys() == stored.keys()
    for kind, expected in stored.items():
        numbers = {key: value for key, value in expected.items() if isinstance(value, int | float)}
        assert {key: results[kind][key] for key in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-3)
        assert results[kind]["left_out"] == 0 and "unknown_training" not in results[kind]


@pytest.mark.parametrize("name", RUNS)
def test_the_command_that_started_it_resumes_it_to_the_same_losses(name, home, command):
    unbroken = metrics(home / name)
    shutil.rmtree(home / name / "model")
    resume(name, home, command)
    # Its validation set loses the twins of its training images.
    passed_over = ("pairs_per_second", "data_seconds", *["val_"] * (name == "twins"))
    for found, expected in zip(metrics(home / name), unbroken, strict=True):
        expected = {key: value for key, value in expected.items() if not key.startswith(passed_over)}
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert vtssl.load(home / name).trained_on.count


def test_twins_of_its_training_images_are_no_longer_scored(home):
    before, after = json.loads((home / "twins/eval/retrieval.json").read_text()), vtssl.evaluate(home / "twins")
    names = [point["name"] for point in json.loads((home / "twins/eval/examples.json").read_text())["map"]["points"]]
    assert after["retrieval"]["images"] < before["images"]
    for stem in (Path(name).stem for name in names if int(Path(name).stem) < 6):
        assert {f"{stem}.jpg", f"{stem}.png"} <= set(names)


@pytest.mark.parametrize("gone", ["nothing", "data", "checkpoints", "both"])
def test_what_it_trained_on_is_found_from_what_is_left(gone, home, tmp_path):
    # It trained on the PNGs. Their JPEG twins are known by the data's pixels, of which format 2 stored no sketch.
    ending = "png" if gone == "data" else "jpg"
    rows = [{"image": home / f"pictures/{number}.{ending}", "caption": f"seen {number}"} for number in range(3)]
    test = as_csv(tmp_path / "test.csv", rows + [{"image": path, "caption": path.stem} for path in INPUTS["images"]])
    for folder in {"data": ["data"], "checkpoints": ["lora/checkpoints"], "both": ["data", "lora/checkpoints"]}.get(
        gone, ()
    ):
        shutil.rmtree(home / folder)
    heir = adapted(home / "lora", tmp_path / "heir", {"data.train": home / "data-1", "train.steps": 0})
    for run in (home / "lora", heir):
        result = vtssl.evaluate(run, {"data.test": test}, split="test")["retrieval"]
        assert result["left_out"] == (0 if gone == "both" else 3)
        assert result.get("exact_copies_only", False) == (gone == "data")
        assert ("cannot be known" in (run / "eval/test/report.html").read_text()) == (gone == "both")


@pytest.mark.parametrize("gone", ["all", "its shards"])
def test_its_results_are_shown_and_compared_without_the_data(gone, home, command):
    for file in (home / "data").iterdir() if gone == "all" else (home / "data").glob("*.tar"):
        file.unlink()
    if gone == "all":
        (home / "data").rmdir()
    assert command("report", home / "fitted").code == 0
    report, done = (home / "fitted/report.html").read_text(), command("compare", home / "fitted", home / "lora")
    assert 'id="retrieval"' in report and "0.6389" in done.out
    assert "cannot be known" in report and "cannot be known" in done.err


def test_its_probe_classifies_as_it_did():
    for found, expected in zip(
        vtssl.load(STORED / "fitted").predict(STORED / "images"), EXPECTED["probe"], strict=True
    ):
        assert found["scores"] == pytest.approx(expected, abs=1e-4)


def test_its_index_needs_nothing_encoded_again(home, monkeypatch, tmp_path):
    set_times(home / "images")
    monkeypatch.setenv(
        "VTSSL_CACHE", str(shutil.copytree(home / "index", tmp_path / "cache", copy_function=shutil.copy))
    )
    monkeypatch.setattr("vtssl.inference.gallery.extract", lambda *_: pytest.fail("An image was encoded again."))
    with as_indexed(home, EXPECTED["index"]["libraries"]):
        found = vtssl.load(home / "lora").search(EXPECTED["texts"][0], "images")
    assert found == [pytest.approx(hit, abs=1e-5) for hit in EXPECTED["index"]["found"]]


def test_its_sweep_measures_nothing_again(command, monkeypatch, tmp_path):
    shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    monkeypatch.setattr(sweep, "_in_own_process", lambda *_: pytest.fail("A cell ran again."))
    done = command("sweep", STORED / "sweep.yaml", "--out", "sweep")
    assert "0.5444" in done.out
    assert "cannot be known" in done.err and "cannot be known" in (tmp_path / "sweep/report.html").read_text()


def test_its_shards_are_fetched_by_their_index():
    with serving(STORED / "data") as server:
        whole, part = (StreamSampler(catalogues(server.url)["train"], Source(), 8, 0) for _ in range(2))
        plans = next(whole.plans(0, range(8))), next(part.plans(0, range(4)))
        assert next(part.candidates(plans[1], 1)) == next(whole.candidates(plans[0], 1))
        assert (len(whole.trained_on().digests), len(part.trained_on().unknown)) == (24, 1)
