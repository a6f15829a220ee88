"""What is said before the first step about settings that suit neither the hardware nor the data."""

import torch

from vtssl.errors import InputError
from vtssl.runtime.distributed import Processes
from vtssl.settings.config import Config

# A step launches thousands of kernels whatever its batch, so with fewer pairs than this a GPU waits for the host.
_SMALLEST_SHARE = 32
# A large batch takes few steps for its epochs, and an update does not go further because its batch is larger.
_FEWEST_STEPS, _LARGE_BATCH, _FEWEST_LARGE_STEPS = 20, 1024, 1000


def check_device(config: Config, device: torch.device, processes: Processes) -> None:
    train, share = config.train, config.train.batch_size // processes.count
    if not share:
        raise InputError(f"train.batch_size is the batch of all {processes.count} processes together. Raise it.")
    if device.type != "cpu" and processes.count > 1 and share < _SMALLEST_SHARE:
        processes.warn(
            f"Each of the {processes.count} GPUs gets only {share} pairs of a batch, so they will hardly be faster "
            f"than fewer. Raise train.batch_size to {_SMALLEST_SHARE * processes.count} or more, or use fewer GPUs."
        )
    has_dropout = "text" in config.towers and not config.text.frozen and config.text.dropout != 0
    is_cached = config.task.encodes_signal and (train.micro_batch_size or share) < share
    if device.type == "mps" and has_dropout and is_cached:
        raise InputError(
            "Apple's GPU has no attention dropout in a pass without gradients, which train.micro_batch_size needs. "
            "Set --text.dropout 0, or --device cpu."
        )


def check_length(config: Config, steps: int, processes: Processes) -> None:
    """Only where the number of steps follows from epochs that a person chose."""
    train = config.train
    fewest = _FEWEST_LARGE_STEPS if train.batch_size >= _LARGE_BATCH else _FEWEST_STEPS
    if 0 < steps < fewest and train.steps is None and not train.fit_to_data:
        processes.warn(
            f"This run has only {steps} steps, which is probably too few to learn from. "
            f"Raise train.epochs to {-(-train.epochs * fewest // steps)} or more, or lower train.batch_size."
        )
