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
from support import assert_same_weights, edit_json, metrics, tiny

import vtssl
from vtssl.settings.layers import on_preset, version_1_values
from vtssl.settings.schema import AS_IN_VERSION_1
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
    cell = replace(cell, config=on_preset(cell.config, version_1_values(cell.config.preset)))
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


@pytest.mark.parametrize(
    ("write", "warning"),
    [
        (
            _split_column,
            "with 18 training examples, which is now known to be wrong.*finds 11 training, 1 validation, 8 test",
        ),
        (_copies, "keeps its split .* known to be wrong"),
        (_captions_cut_alike, "keeps its loss, which is now known to be wrong"),
        (lambda folder, rows: as_csv(folder / "m.csv", rows), None),
    ],
)
def test_a_run_of_version_1_keeps_its_split_and_loss_and_says_where_they_are_wrong(write, warning, tmp_path, caplog):
    rows = [{"image": f"{n}.png", "caption": f"tile {n}"} for n in range(20)]
    for n, row in enumerate(rows):
        (tmp_path / row["image"]).write_bytes(png(n))
    settings = {"data.train": write(tmp_path, rows), "train.batch_size": 18, "train.checkpoint_every": 1}
    as_then = settings | AS_IN_VERSION_1 | {"data.allow_overlap": True}
    unbroken = vtssl.pretrain(tiny(None, tmp_path / "unbroken", as_then))
    crash(tiny(None, run := tmp_path / "run", as_then), at=2)
    for file in run.rglob("trained-on.npz"):
        file.unlink()
    edit_json(run / "run.json", lambda stored: stored.pop("preset"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("  version: 1\n", ""))
    caplog.clear()
    if write is _copies:  # Each held-out image is a copy of a training image, so nothing is left to validate on.
        settings["data.allow_overlap"] = True
    assert_same_weights(vtssl.pretrain(tiny(None, run, settings)), unbroken)
    assert re.search(warning, caplog.text) if warning else "known to be wrong" not in caplog.text
    assert vtssl.evaluate(run, report=False)["retrieval"]["captions"] == 2
