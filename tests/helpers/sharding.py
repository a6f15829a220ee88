"""A run that is sharded, stopped and resumed beside a plain one. As a script, it is a process of the sharded one."""

import logging
import os
import sys

import pytest
import torch
from crashing import crash
from launching import run_ranks
from stepping import EXACT
from support import ROOT, column, settings_file, tiny, weights

import vtssl

# Adam makes whole steps of gradients that are only rounding, so weights are compared under LARS.
STEADY = EXACT | {"train.steps": 10, "train.batch_size": 15, "train.optimizer": "lars", "train.lr": 0.3}
STEADY |= {"train.keep": "best", "train.clip_norm": 0.5, "train.checkpoint_every": 4}


def check_sharded_run(count, scenes, folder, changes=None, env=None, tolerance=1e-4):
    settings, run = STEADY | (changes or {}), folder / "sharded"
    file = settings_file(tiny(scenes, run, settings | {"train.sharded": True}), folder / "settings.yaml")
    assert "Resuming from" in run_ranks(count, ROOT / "tests/helpers/sharding.py", file, env=env)[0]
    assert len(list(run.glob("checkpoints/step-00000010/optimizer/*"))) == count
    alone = vtssl.pretrain(tiny(scenes, folder / "alone", settings))
    assert column(run, "loss") == pytest.approx(column(alone, "loss"), abs=tolerance)
    torch.testing.assert_close(weights(run), weights(alone), rtol=0, atol=tolerance)


if __name__ == "__main__":
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    logging.basicConfig(level=logging.INFO)
    crash(vtssl.Config.load(sys.argv[1]), at=7)
    vtssl.pretrain(vtssl.Config.load(sys.argv[1]))
