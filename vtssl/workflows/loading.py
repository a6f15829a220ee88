"""The model of a command that uses one without training it."""

import torch

from vtssl.model import Model, load


def load_on_best_device(run: str) -> Model:
    return load(run, torch.accelerator.current_accelerator(check_available=True) or "cpu")
