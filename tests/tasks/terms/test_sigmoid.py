"""The sigmoid loss against transformers' own, through a whole tiny SigLIP."""

import pytest
import torch
from launching import run_ranks
from siglip_step import ours, theirs
from support import ROOT


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_the_loss_and_its_gradients_equal_those_of_transformers(micro_batch_size, aligned):
    torch.testing.assert_close(ours(aligned("siglip"), micro_batch_size), theirs(aligned("siglip")), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_they_do_in_two_processes(aligned, tmp_path):
    run_ranks(2, ROOT / "tests/helpers/siglip_step.py", aligned("siglip"), tmp_path)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), theirs(aligned("siglip")), rtol=0, atol=1e-6)
