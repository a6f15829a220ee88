"""Runs and shards that earlier releases stored open in this one, and mean what they did."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import metrics

import vtssl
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
    assert results.keys() == stored.keys()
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
    assert {"folder": cell.folder.as_posix(), "of": _identity(cell)} == EXPECTED["sweep"]
