"""What a run watches for: settings that suit neither hardware nor data, failures, bad steps and slow data."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vtssl.console import log
from vtssl.data.sampling.samplers import Sampler
from vtssl.errors import Error, InputError, first_line, is_out_of_memory
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config
from vtssl.settings.plan import Plan
from vtssl.training.progress import Progress
from vtssl.training.step import Outcome
from vtssl.training.workers import dead_worker

MAX_SKIPPED_IN_A_ROW = 8
WAIT_WORTH_A_WARNING = 10  # seconds

# gloo raises a plain RuntimeError, which names its source file.
_LOST_PEER = re.compile(r"gloo/transport")
# A step launches thousands of kernels whatever its batch, so with fewer pairs than this a GPU waits for the host.
_SMALLEST_SHARE = 32
# A large batch takes few steps for its epochs, and an update does not go further because its batch is larger.
_FEWEST_STEPS, _LARGE_BATCH, _FEWEST_LARGE_STEPS = 20, 1024, 1000


@contextmanager
def explaining_failures(pairs_at_once: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error):
            raise Error(
                f"Out of memory with {pairs_at_once} pairs in a tower at once. Lower train.micro_batch_size, "
                f"to {max(1, pairs_at_once // 2)} for example: the batch and its loss stay the same."
            ) from None
        if dead := dead_worker(error):
            raise dead from None
        if "more than 1 value per channel" in str(error):
            raise InputError(
                "BatchNorm cannot train on one small image at a time. "
                "Raise train.micro_batch_size or train.batch_size, or set image.frozen_batch_norm."
            ) from None
        raise


@contextmanager
def explaining_lost_processes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.distributed.DistError) or _LOST_PEER.search(str(error)):
            raise Error(
                f"Another process of this run has ended, or cannot be reached ({first_line(error)}). "
                "Look for its error, then repeat the command to resume."
            ) from None
        raise


def check_finite(outcome: Outcome, progress: Progress, scaler: torch.amp.GradScaler, report: bool) -> None:
    """Counts a skipped step, and stops at too many in a row."""
    if outcome.applied:
        progress.skipped_in_a_row = 0
        return
    if not outcome.bad_terms and scaler.is_enabled() and scaler.get_scale() >= 1:
        return  # fp16 finds its loss scale by overflowing.
    cause = "the gradient" if not math.isfinite(outcome.gradient_norm) else "a BatchNorm statistic"
    cause = f"the {outcome.bad_terms[-1]} loss" if outcome.bad_terms else cause
    progress.skipped_in_a_row += 1
    if progress.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
        raise Error(
            f"Stopped at step {progress.step}: {cause} was not finite, and {progress.skipped_in_a_row} steps "
            "in a row were skipped. Lower train.lr, with a new --out, or set train.precision to bf16 or fp32."
        )
    if report:
        log.warning(f"Step {progress.step} changed nothing, since {cause} was not finite.")


def check_bad_images(progress: Progress, epoch_size: int, batch_size: int, max_share: float) -> None:
    epochs_begun = math.ceil(progress.step * batch_size / epoch_size)
    if progress.bad_images > max_share * epoch_size * epochs_begun:
        raise InputError(
            f"{progress.bad_images} of {progress.step * batch_size} images so far were unreadable, which is more "
            f"than data.max_bad_share ({max_share}) of an epoch. Mend the images named above, or raise it."
        )


class DataStallMonitor:
    """Says once that most of the time goes to waiting for data."""

    def __init__(self, workers: int, processes: Processes) -> None:
        self._workers, self._processes = workers, processes
        self._steps, self._waited, self._seconds, self._said = 0, 0.0, 0.0, False

    def note(self, waited: float, seconds: float) -> None:
        self._steps += 1
        if self._steps == 1 or self._said:  # The first step waits for the workers to start.
            return
        self._waited, self._seconds = self._waited + waited, self._seconds + seconds
        if self._steps > 10 and self._waited > max(self._seconds / 2, WAIT_WORTH_A_WARNING):
            self._said = True
            self._processes.warn(
                f"{self._waited / self._seconds:.0%} of the time goes to waiting for data. Raise data.workers "
                f"(now {self._workers}) if there are idle cores, store smaller images, or move them to a local disk."
            )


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


def check_same_data(samplers: dict[str, Sampler | None], processes: Processes) -> None:
    """By content, since each machine may keep its copy under another path. A stream is known only by its size."""

    def content(sampler: Sampler | None) -> tuple[int, int]:
        if not (sampler and (own := sampler.records)):
            return sampler.epoch_size if sampler else 0, 0
        parts = own.digests.tobytes(), bytes(own.captions.data), own.caption_counts().tobytes()
        return len(own), stable_hash(*parts, own.label_fingerprint())

    for name, sampler in samplers.items() if processes.count > 1 else ():
        first, *others = processes.collect(content(sampler))
        if odd := next(((rank, own) for rank, own in enumerate(others, 1) if own != first), None):
            rank, (count, _) = odd
            why = "as many, but other images, captions or labels, or another order" if count == first[0] else count
            raise InputError(
                f"The processes do not have the same {name} data. Process 0 has {first[0]} examples, and process "
                f"{rank} has {why}. Give every machine the whole of the same files; vtssl divides them itself."
            )


def check_length(plan: Plan, processes: Processes) -> None:
    """Only where the number of steps follows from what a person chose."""
    train, last = plan.config.train, plan.stages[-1]
    fewest, steps = _FEWEST_LARGE_STEPS if train.batch_size >= _LARGE_BATCH else _FEWEST_STEPS, last.steps * last.trains
    is_chosen = not train.fit_to_data or plan.is_set_by_user("train.batch_size", "train.epochs")
    if 0 < steps < fewest and train.steps is None and is_chosen and not train.minutes:
        processes.warn(
            f"This run has only {steps} steps, which is probably too few to learn from. "
            f"Raise train.epochs to {-(-train.epochs * fewest // steps)} or more, or lower train.batch_size."
        )
