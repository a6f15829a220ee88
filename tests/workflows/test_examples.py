"""The scripts in examples/, with small towers."""

import re
import runpy
import shutil
import sys

import datasets
import pytest
from manifests import captions_of, image_folder
from support import ROOT, metrics, settings_file, tiny


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_trains_and_prints_a_figure(script, scenes, tmp_path, monkeypatch, capsys):
    photos = image_folder(shutil.copytree(scenes / "train2017", tmp_path / "photos"), captions_of(scenes))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), str(photos), settings_file(tiny(None, "x"), tmp_path / "t.yaml")])
    # Both libraries would otherwise call their makers' servers.
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # Older versions do on import.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"\d\.\d\d", capsys.readouterr().out)
    assert len(metrics(tmp_path / "runs" / script.stem.replace("_", "-"))) == 4
