import sys

import pytest
from crashing import TEN, crash
from launching import run_forked
from support import column, settings_file, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vtssl


def test_tensorboard_has_each_step_once_after_a_resume(scenes, tmp_path):
    config = tiny(scenes, tmp_path, TEN | {"log.tensorboard": True})
    crash(config, at=8)
    vtssl.pretrain(config)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == column(tmp_path, "step")
    assert [event.value for event in events] == pytest.approx(column(tmp_path, "loss"))


@pytest.mark.slow
def test_wandb_records_the_losses(scenes, tmp_path):
    config = settings_file(tiny(scenes, tmp_path / "run", {"log.wandb": True}), tmp_path / "tiny.yaml")
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = run_forked("-m", "vtssl", "pretrain", "--config", config, env=offline)
    assert done.returncode == 0, done.stderr
    (record,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert all(str(loss).encode() in record.read_bytes() for loss in column(tmp_path / "run", "contrastive"))


def test_a_missing_extra_is_named_before_any_work(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install 'vtssl[wandb]'" in command("pretrain", "--log.wandb").err
