import numpy as np
import pytest
import scipy.linalg
import torch
from adapting import adapting
from support import assert_same_weights, weights
from torch.nn import functional as F

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.network.heads.canonical import Canonical, Moments
from vtssl.settings.sections import Data
from vtssl.training.fitted_heads import POWERS, RIDGES


def test_the_directions_solve_the_generalised_eigenproblem_of_cca_and_ignore_the_mean():
    torch.manual_seed(0)
    shared = torch.randn(300, 3, dtype=torch.float64)
    x, s = (shared @ torch.randn(3, width).double() + torch.randn(300, width) + 2 for width in (7, 5))
    moments = Moments(7, 5)
    for rows in torch.arange(300).split(70):
        moments.add(x[rows], s[rows])
    found = Canonical(moments).directions(1e-9, 4)

    beside_mean = x.numpy() @ scipy.linalg.null_space(x.mean(dim=0, keepdim=True))
    both = np.cov(np.hstack([beside_mean, s]).T)
    squares = scipy.linalg.eigvalsh(both[:6, 6:] @ np.linalg.solve(both[6:, 6:], both[6:, :6]), both[:6, :6])
    assert found.correlations.tolist() == pytest.approx(np.sqrt(squares[::-1][:4]), abs=1e-6)
    a, b = x @ found.x.T, (s - s.mean(dim=0)) @ found.s.T
    torch.testing.assert_close(a.T @ b / 300, found.correlations.diag(), rtol=0, atol=1e-6)
    torch.testing.assert_close(a.T @ a / 300, torch.eye(4).double(), rtol=0, atol=1e-6)
    torch.testing.assert_close(found.x @ found.x_inverse, torch.eye(4).double())


@pytest.mark.parametrize("shared", [True, False])
def test_the_model_computes_the_fit_of_all_training_pairs(shared, towers, scenes, tmp_path):
    settings = {"train.steps": 0, "head.shared": shared, "train.batch_size": 24, "data.val_share": 0}
    rows = [{"image": str(image), "captions": texts} for image, texts, _ in Splits(Data(root=str(scenes))).train]
    model = vtssl.load(vtssl.pretrain(adapting(towers | {"data.root": None}, tmp_path, settings), dataset=rows))
    images, texts = zip(*((row["image"], text) for row in rows for text in row["captions"]), strict=True)
    x, s = model.encode_images(images).double(), model.text_tower(model.tokenize(texts)).detach().double()
    moments = Moments(x.shape[1], s.shape[1])
    moments.add(x, s)
    found = Canonical(moments).directions(RIDGES[0], 12)
    scale = found.correlations ** POWERS[0]
    expected = F.normalize(x @ found.x.T * scale) @ F.normalize((s - s.mean(dim=0)) @ found.s.T * scale).T
    torch.testing.assert_close(model.similarity(images, texts).double(), expected, rtol=0, atol=2e-3)


def test_fitted_heads_beat_random_ones_and_are_the_runs_start(towers, tmp_path):
    random = vtssl.pretrain(adapting(towers, tmp_path / "random", {"train.steps": 0, "head.start": "random"}))
    fitted = vtssl.pretrain(adapting(towers, tmp_path / "fitted", {"train.steps": 0}))
    before, after = (vtssl.evaluate(run, report=False)["retrieval"]["mean_recall"] for run in (random, fitted))
    assert after > before + 0.05
    assert_same_weights(
        vtssl.pretrain(adapting(towers, tmp_path / "trained", {"train.steps": 1})) / "untrained", fitted
    )


def test_the_heads_of_init_are_kept(trained, scenes, tmp_path):
    settings = {"init": trained, "data.root": scenes, "train.steps": 0, "out": tmp_path}
    run = vtssl.pretrain(vtssl.Config.load("adapt-small", settings))
    assert torch.equal(weights(run)["head.weight"], weights(trained)["head.weight"])
