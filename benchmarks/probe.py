"""The linear probe at COCO's size, choice of penalty included.

The features are drawn, not extracted: non-negative, correlated, and only partly predictive of 80 rare labels.
"""

import argparse
import time

import torch
from measure import megabytes
from torch import Tensor

from vtssl.evaluation.metrics import multi_label_metrics
from vtssl.evaluation.probe_fitting import fit_probe

VAL, CLASSES = 5_000, 80


def sample(rows: int, width: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    frequencies = 0.5 / torch.arange(1, CLASSES + 1)
    labels = torch.rand(rows, CLASSES) < frequencies
    signal = torch.randn(CLASSES, width)
    nuisance = torch.randn(512, width) / torch.arange(1, 513)[:, None].sqrt()
    features = torch.empty(len(labels), width)
    for block, present in zip(features.split(4096), labels.split(4096), strict=True):
        seen = present * 2 * torch.rand(present.shape) + 0.25 * torch.randn(present.shape)
        block.copy_(seen @ signal + torch.randn(len(block), 512) @ nuisance + torch.randn_like(block) - 2).relu_()
    return features, labels


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=118_000, help="to fit on (default: %(default)s)")
    parser.add_argument("--width", type=int, default=2_048, help="default: %(default)s")
    given = parser.parse_args()
    rows, width = given.rows, given.width
    features, labels = sample(rows + VAL, width)
    started = time.perf_counter()
    probe = fit_probe(features[:rows], labels[:rows], exclusive=False, penalty=None, seed=0)
    seconds = time.perf_counter() - started
    auc = multi_label_metrics(labels[rows:].numpy(), probe(features[rows:]).numpy())["micro_roc_auc"]
    print(f"{rows} x {width} on {torch.get_num_threads()} threads: {seconds:.0f} s, peak {megabytes('VmHWM'):.0f} MB")
    print(f"penalty {probe.penalty:.2g}, micro ROC-AUC {auc:.3f}")
