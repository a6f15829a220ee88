"""A run that breaks off at a chosen step."""

import pytest

import vtssl
from vtssl.training.step import Step

# Everything that draws or keeps state is on.
RANDOM = {"text.dropout": 0.2, "augment.min_crop": 0.6, "train.micro_batch_size": 6, "train.checkpoint_every": 3}
TEN = RANDOM | {"train.steps": 10}


def crash(config, at, **own):
    call = Step.__call__

    def failing(self, batch, step, *rest):
        return 1 / 0 if step == at else call(self, batch, step, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Step, "__call__", failing)
        vtssl.pretrain(config, **own)
