"""A run keeps the preset values that it started with."""

import shutil

import pytest
import yaml
from crashing import crash
from stored_runs import AS_IN_FORMAT_1, as_format_1
from support import ROOT, TINY, assert_same_weights, tiny

import vtssl
from vtssl.formats import upgrade
from vtssl.settings import schema
from vtssl.settings.config import SCHEMA
from vtssl.storage.runs import Run

STEPS = {"train.steps": 6, "train.checkpoint_every": 2}


@pytest.fixture
def improve(tmp_path, monkeypatch):
    """Changes the preset `demo`, as a later release might."""
    folder = shutil.copytree(ROOT / "configs", tmp_path / "presets")
    monkeypatch.setattr(schema.resources, "files", lambda package: folder)

    def change():
        preset = yaml.safe_load((folder / "demo.yaml").read_text())
        preset["train"] |= {"lr": 0.02, "warmup": 0.3}
        preset["text"]["options"] |= {"num_attention_heads": 4, "hidden_act": "relu"}
        preset["head"]["shared"] = False
        (folder / "demo.yaml").write_text(yaml.safe_dump(preset))
        assert vtssl.Config.load("demo").train.lr == 0.02

    return change


@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "format version 1"])
def test_the_same_command_resumes_with_the_old_values(improve, recorded, scenes, tmp_path):
    first = STEPS | ({} if recorded else AS_IN_FORMAT_1)
    unbroken = vtssl.pretrain(tiny(scenes, tmp_path / "unbroken", first))
    crash(tiny(scenes, tmp_path / "run", first), at=3)
    if not recorded:
        as_format_1(tmp_path / "run")
    improve()
    crash(tiny(scenes, tmp_path / "run", STEPS), at=5)
    assert_same_weights(vtssl.pretrain(tiny(scenes, tmp_path / "run", STEPS)), unbroken)
    assert vtssl.load(vtssl.pretrain(tiny(scenes, tmp_path / "new", STEPS))).text_head is not None


def test_what_the_user_sets_or_stops_setting_is_still_refused(improve, scenes, command):
    flags = ["pretrain", "--config", "demo", "--data.root", scenes, "--train.steps", 1, "--out", "run"]
    assert command(*flags, "--seed", 3).code == 0
    improve()
    assert "is finished" in command(*flags, "--seed", 3).err
    assert "train.lr: 0.003 there, 0.02 now" in command(*flags, "--seed", 3, "--train.lr", 0.02).err
    assert "seed: 3 there, 0 now" in command(*flags).err


@pytest.mark.slow
def test_a_sweep_adds_seeds_with_the_values_of_its_first_ones(improve, scenes, command, tmp_path):
    settings = TINY | {"preset": "demo", "data.root": str(scenes)}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump({"settings": settings, "measure": ["neighbours.top1"]}))
    assert command("sweep", "mine.yaml", "--out", "out").code == 0
    improve()
    done = command("sweep", "mine.yaml", "--out", "out", "--seeds", 0, 1)
    assert (done.code, "Cell 1 of" in done.err) == (0, False)
    rates = [yaml.safe_load(file.read_text())["train"]["lr"] for file in tmp_path.glob("out/*/seed-*/config.yaml")]
    assert rates == [0.003, 0.003]


def test_the_settings_file_of_an_older_run_gains_nothing_from_todays_preset(tmp_path):
    (tmp_path / "config.yaml").write_text("preset: coco")
    assert vtssl.Config.load(tmp_path / "config.yaml").head.start == "fitted"
    (tmp_path / "run.json").write_text("{}")
    config = vtssl.Config.load(tmp_path / "config.yaml")
    assert (config.preset, config.head.start, config.image.trainable_blocks) == ("coco", "random", None)


def test_every_setting_has_a_meaning_for_the_runs_that_lack_it():
    assert upgrade.settings({}).keys() == SCHEMA.types.keys()


def test_such_a_run_does_not_take_todays_default(tmp_path):
    (tmp_path / "config.yaml").write_text("seed: 1")
    (tmp_path / "run.json").write_text('{"format_version": 1}')
    assert (Run(tmp_path).read_config().data.label_separator, vtssl.Config().data.label_separator) == (",;|", "auto")


def test_evaluating_on_other_data_resets_only_what_describes_the_source():
    trained = vtssl.Config.load("simclr", {"data.reduced_decoding": False, "data.encoding": "cp1252", "data.val": "v"})
    data = trained.for_evaluation({"data.train": "other"}).data
    assert (data.reduced_decoding, data.pairs, data.encoding, data.val) == (False, "two_views", "utf-8", None)


def test_every_setting_has_help():
    assert SCHEMA.help.keys() == SCHEMA.types.keys()
