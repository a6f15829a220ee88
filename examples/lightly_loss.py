"""Trains with VICReg from lightly in place of vtssl's terms: python examples/lightly_loss.py DATA [SETTINGS]

DATA is anything that --data.train takes. SETTINGS is a preset or a YAML file.
"""

import sys

from lightly.loss import VICRegLoss

import vtssl

changes = {"data.train": sys.argv[1], "out": "runs/lightly-loss", "objective.contrastive": 0, "objective.inverse": 0}
config = vtssl.Config.load(sys.argv[2] if sys.argv[2:] else "coco-frozen", changes)


def show(row):
    if "val_vicreg" in row:
        print(f"Step {row['step']}: VICReg is {row['vicreg']:.2f} in training, {row['val_vicreg']:.2f} in validation")


# VICReg takes variances over the batch, so it is a joint term: vtssl gathers the whole batch for it.
vtssl.pretrain(config, terms={"vicreg": vtssl.Term(VICRegLoss(), weight=0.1, joint=True)}, callbacks=[show])
