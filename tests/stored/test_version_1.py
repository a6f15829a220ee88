"""Runs and shards of format 1 open in this release, and mean what they did."""

import contextlib
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from crashing import crash
from manifests import as_csv, png
from stored_runs import AS_IN_FORMAT_1, as_format_1
from support import assert_same_weights, metrics, tiny

import vtssl
from vtssl.formats import upgrade
from vtssl.settings.layers import Layers
from vtssl.settings.sweeps import read_sweep
from vtssl.workflows.sweep import _identity

STORED = Path(__file__).parent / "version-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
INPUTS = {"images": sorted((STORED / "images").iterdir()), "texts": EXPECTED["texts"]}


@pytest.fixture(params=EXPECTED["runs"])
def run(request, tmp_path):
    """A copy of a stored run, whose settings name a copy of its data."""
    for name in ("data", request.param):
        shutil.copytree(STORED / name, tmp_path / name)
    config = tmp_path / request.param / "config.yaml"
    config.write_text(config.read_text().replace("/tmp/vtssl-stored", str(tmp_path)))
    return config.parent


def test_it_loads_to_the_same_features(run):
    model = vtssl.load(run)
    for kind, both in EXPECTED["runs"][run.name]["features"].items():
        for projected, expected in zip((False, True), both, strict=True):
            np.testing.assert_allclose(getattr(model, f"encode_{kind}")(INPUTS[kind], projected), expected, atol=1e-5)


def test_it_evaluates_to_the_same_results(run):
    stored = {file.stem: json.loads(file.read_text()) for file in run.glob("eval/*.json")}
    results = vtssl.evaluate(run)
    assert results.keys() - {"few_labels"} == stored.keys()
    for name, expected in stored.items():
        assert results[name].keys() >= expected.keys()
        numbers = {key: value for key, value in expected.items() if isinstance(value, int | float)}
        assert {key: results[name][key] for key in numbers} == pytest.approx(numbers, rel=1e-3, abs=1e-3)
    assert run.name in (run / "report.html").read_text()


@pytest.mark.parametrize("run", ["captions", "views", "mlm"], indirect=True)
def test_it_exports_the_same_features(run, command):
    for kind, both in EXPECTED["runs"][run.name]["features"].items():
        library = {"images": "timm", "texts": "transformers"}[kind]
        assert command("export", run, "--format", library, "--out", library).code == 0
        with contextlib.chdir(library):
            exec(re.search(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)[1], card := {})
            for found, expected in zip(card[f"encode_{kind}"](INPUTS[kind]), both, strict=True):
                np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_command_that_started_it_resumes_it_to_the_same_losses(run, command):
    again = [word.replace("{home}", str(run.parent)) for word in EXPECTED["runs"][run.name]["command"]]
    assert "is finished" in command("pretrain", *again).err
    unbroken = metrics(run)
    shutil.rmtree(run / "model")
    assert "step-00000003" in command("pretrain", *again).err
    for found, expected in zip(metrics(run), unbroken, strict=True):
        del expected["pairs_per_second"], expected["data_seconds"]
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


def test_a_sweep_still_knows_the_runs_that_it_has_measured():
    (cell,) = read_sweep(str(STORED / "sweep.yaml"), {}, None, None).cells
    cell = replace(cell, config=Layers.of(cell.config, upgrade.sweep_presets({})[cell.config.preset]).config())
    assert {"folder": cell.folder.as_posix(), "of": _identity(cell)} == EXPECTED["sweep"]


def _split_column(folder, rows):
    return as_csv(folder / "m.csv", [row | {"split": "train" if n < 12 else "test"} for n, row in enumerate(rows)])


def _copies(folder, rows):
    for n, row in enumerate(rows):
        (folder / row["image"]).write_bytes(png(n % 5))
    return as_csv(folder / "m.csv", rows)


def _captions_cut_alike(folder, rows):
    return as_csv(
        folder / "m.csv", [row | {"caption": "long " * 200 + "ab"[n % 2]} for n, row in enumerate(rows[:2])] + rows[2:]
    )


def _plain(folder, rows):
    return as_csv(folder / "m.csv", rows)


def unfinished(write, folder, epochs=4):
    """The settings of a run of format 1 that has broken off, and an unbroken run like it."""
    rows = [{"image": f"{n}.png", "caption": f"tile {n}"} for n in range(20)]
    for n, row in enumerate(rows):
        (folder / row["image"]).write_bytes(png(n))
    length = {"train.steps": None, "train.epochs": epochs, "train.batch_size": 9, "train.checkpoint_every": 1}
    settings = length | {"data.train": write(folder, rows), "data.allow_overlap": write is _copies}
    unbroken = vtssl.pretrain(tiny(None, folder / "unbroken", settings | AS_IN_FORMAT_1))
    crash(tiny(None, folder / "run", settings | AS_IN_FORMAT_1), at=2)
    as_format_1(folder / "run")
    return tiny(None, folder / "run", settings), unbroken


@pytest.mark.parametrize("write", [_split_column, _copies, _captions_cut_alike, _plain])
def test_an_unfinished_run_resumes_with_its_batches_and_says_once_what_is_new(write, tmp_path, caplog):
    caplog.set_level("INFO")
    config, unbroken = unfinished(write, tmp_path)
    crash(config, at=4)
    assert_same_weights(run := vtssl.pretrain(config), unbroken)
    assert caplog.text.count("today's crops") == 1
    result = vtssl.evaluate(run, {"data.allow_overlap": False}, report=False)["retrieval"]
    assert (result["left_out"], "unknown_training" in result) == (0, False)


@pytest.mark.parametrize("crashes_at", [2, 4], ids=["before its next checkpoint", "after it"])
def test_one_whose_data_reads_differently_keeps_its_length_and_every_result_says_so(crashes_at, tmp_path, caplog):
    config, unbroken = unfinished(_plain, tmp_path)
    rows = (tmp_path / "m.csv").read_text().splitlines()
    (tmp_path / "m.csv").write_text("\n".join(rows[:-6]))  # As if today's rules passed over some files.
    crash(config, at=crashes_at)
    assert len(metrics(run := vtssl.pretrain(config))) == len(metrics(unbroken)) == 8
    assert caplog.text.count("may have trained on images that are now held out") == 1
    assert "cannot be known" in vtssl.evaluate(run, report=False)["retrieval"]["unknown_training"]
    (tmp_path / "m.csv").write_text("\n".join(rows))
    with pytest.raises(vtssl.Error, match="holds another run"):
        vtssl.pretrain(config.changed({"train.epochs": 9}))
