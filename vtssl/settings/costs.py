"""The time, memory and disk that stages will take, from what was measured with the run's own settings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vtssl.settings.plan import Plan, Stage

# With its checksums, on a solid-state disk.
_SECONDS_FOR_A_BYTE = 2e-9
# What follows a transformer's last block, as a share of the whole tower's work.
_HEADS = 0.02
# The share of a step that goes to the image tower, and so shrinks with the image.
_OF_IMAGES = 0.75
# The loss takes one pass over the validation set. The recall, which is in float32, takes the time of one and a half.
_LOSS_PASS, _RECALL_PASS, _MIXES = 1.0, 1.5, 3
# Copies of the weights that train: the optimiser's moments, and the candidates of train.keep best.
_MOMENTS, _CANDIDATES = 2, 3
FEW_CAPTIONS = 2


class Prices(NamedTuple):
    """Seconds of the whole launch, and bytes of one process. A side that is not cached has no price of its own."""

    image: float
    """For a new image to pass the frozen part of its tower."""
    text: float
    forward: float
    """For an example to pass all the rest."""
    step: float
    """What a step takes whatever its batch."""
    row: float
    """What each example adds to that."""
    setup: float
    image_bytes: float = 0
    text_bytes: float = 0
    weight_bytes: float = 0
    trained_bytes: float = 0
    activation_bytes: float = 0
    """Of one example."""
    resident_bytes: float = 0
    """What the process held before it trained, with the weights."""
    blocks: int = 0
    """Of the image tower."""
    smaller_size: int | None = None
    processes: int = 1
    shards: int = 1


@dataclass(frozen=True)
class Costs:
    plan: Plan
    prices: Prices
    texts: Callable[[str, int | None, int | None], int]
    """The number of different captions in a portion of "train" or "val", given its images and their captions."""
    of_blocks: Prices | None = None
    """Those of a stage for the last blocks, if whole towers follow it."""

    def seconds(self, stages: Sequence[Stage], done: int = 0) -> list[float]:
        """For each stage after the first `done`. What an earlier stage has cached costs a later one nothing."""
        each = [self._stage(stage, *new) for stage, new in zip(stages, self._new_inputs(stages), strict=True)]
        return [own + self._start(stages[0]) * (index == 0) for index, own in enumerate(each)][done:]

    def closing(self, stage: Stage) -> float:
        """From a stage's last step to its end."""
        own, keeps_best = self._of(stage), stage.config.train.keep == "best"
        passes = self._validation_passes(stage) + keeps_best * _MIXES * _RECALL_PASS
        saved = self._checkpoint_bytes(stage) + own.weight_bytes
        return passes * self._val_images(stage) * own.forward + saved * _SECONDS_FOR_A_BYTE

    def memory(self, stages: Sequence[Stage]) -> float:
        """The peak comes in a step, or when a checkpoint has been copied to be written."""

        def peak(stage: Stage) -> float:
            own, train = self._of(stage), stage.config.train
            at_once = min(math.ceil(train.batch_size / own.processes), train.micro_batch_size or math.inf)
            held = own.trained_bytes * (1 + self._copies(stage))
            if own.shards > 1:  # Its checkpoints need no copy.
                return (own.weight_bytes + held) / own.shards - own.weight_bytes + at_once * own.activation_bytes
            return held + max(at_once * own.activation_bytes, self._checkpoint_bytes(stage))

        return self.prices.resident_bytes + max([self.prices.weight_bytes, *(peak(s) for s in stages if s.trains)])

    def disk(self, stages: Sequence[Stage]) -> float:
        """The model, its start, the checkpoints that are kept, and the caches."""
        train, cached = self.plan.config.train, [0.0, 0.0]
        written = (
            size
            for stage in stages
            for size in [self._checkpoint_bytes(stage)] * stage.trains * math.ceil(stage.steps / train.checkpoint_every)
        )
        for stage, (images, texts) in zip(stages, self._new_inputs(stages), strict=True):
            own = self._of(stage)
            cached = [cached[0] + images * own.image_bytes, cached[1] + texts * own.text_bytes]
        # A plan that trains the heads keeps the output of two trunks.
        stores = 1 + any(self._is_heads(stage) and stage.trains for stage in stages)
        most = self.plan.config.data.cache_gigabytes * 1e9
        caches = stores * min(cached[0], most) + min(cached[1], most)
        return 2 * self.prices.weight_bytes + sum(list(written)[-train.keep_checkpoints :]) + caches

    def _stage(self, stage: Stage, new_images: float, new_texts: float) -> float:
        own, train, val = self._of(stage), stage.config.train, self._val_images(stage)
        seconds = own.setup + new_images * own.image + new_texts * own.text
        images = stage.images or self.plan.data.examples
        if not stage.trains:
            passing = (images + val) * own.forward * _RECALL_PASS
            return seconds + own.setup + passing + own.weight_bytes * _SECONDS_FOR_A_BYTE
        drawn = stage.steps * train.batch_size
        # What the cache has no room for is encoded in every epoch.
        room = stage.config.data.cache_gigabytes * 1e9 / own.image_bytes if own.image_bytes else math.inf
        seconds += max(0, drawn - images) * max(0, 1 - room / images) * own.image
        validations = math.ceil(drawn / images / train.validate_every - 0.01) - 1
        seconds += max(0, validations) * self._validation_passes(stage) * val * own.forward
        return seconds + stage.steps * own.step + drawn * own.row + self.closing(stage)

    def _start(self, first: Stage) -> float:
        """Scoring the starting weights at their own size. They are saved meanwhile."""
        own, is_resized = self.prices, first.config.data.image_size != self.plan.config.data.image_size
        scoring = self._val_images(first) * (own.image * is_resized + own.forward * (is_resized or first.trains))
        return scoring + is_resized * own.setup + own.weight_bytes * _SECONDS_FOR_A_BYTE / 2

    def _new_inputs(self, stages: Sequence[Stage]) -> Iterator[tuple[float, float]]:
        """Stages that train no more blocks than the run's settings do share their caches."""
        held: dict[float, tuple[float, float]] = {}
        for stage in stages:
            images = min(stage.images or self.plan.data.examples, stage.steps * stage.config.train.batch_size)
            texts = self.texts("train", images, stage.captions)
            texts += self.texts("val", stage.val_images, FEW_CAPTIONS if stage.val_images else None)
            needed = images + self._val_images(stage), texts
            had = held.get(depth := stage.blocks if self._is_apart(stage) else max(stage.blocks, self._blocks), (0, 0))
            held[depth] = max(had[0], needed[0]), max(had[1], needed[1])
            yield held[depth][0] - had[0], held[depth][1] - had[1]

    def _of(self, stage: Stage) -> Prices:
        """The measured prices, in proportion to the patches and the blocks of this stage."""
        if self.of_blocks and self._is_apart(stage):
            return self.of_blocks
        own, area = self.prices, (stage.config.data.image_size / self.plan.config.data.image_size) ** 2
        less = 1 - _OF_IMAGES * (1 - area)
        own = own._replace(image=own.image * area, image_bytes=own.image_bytes * area, row=own.row * less)
        own = own._replace(forward=own.forward * less, activation_bytes=own.activation_bytes * area)
        if self._is_heads(stage):
            by_blocks = (
                own.image * own.blocks / (own.blocks - self._blocks)
                if own.image and own.blocks > self._blocks
                else math.inf
            )
            whole, share = min(by_blocks, own.image + own.forward), 1 / (self._blocks + 2)
            own = own._replace(image=whole, forward=_HEADS * whole, row=3 * _HEADS * whole)
        elif self._blocks < stage.blocks < math.inf:
            share, trunk = stage.blocks / self._blocks, (own.blocks - stage.blocks) / (own.blocks - self._blocks)
            own = own._replace(image=own.image * trunk, forward=own.forward * share, row=own.row * share)
        else:
            return own
        return own._replace(
            **{name: getattr(own, name) * share for name in ("step", "trained_bytes", "activation_bytes")}
        )

    @property
    def _blocks(self) -> float:
        return Stage("train", 0, self.plan.config).blocks

    def _is_apart(self, stage: Stage) -> bool:
        return self.of_blocks is not None and stage.blocks < self._blocks

    def _is_heads(self, stage: Stage) -> bool:
        return stage.blocks == 0 < self._blocks

    def _val_images(self, stage: Stage) -> int:
        return stage.val_images or self.plan.data.val_examples

    def _validation_passes(self, stage: Stage) -> float:
        return _LOSS_PASS + _RECALL_PASS * stage.config.task.has_retrieval

    def _copies(self, stage: Stage) -> int:
        return _MOMENTS + _CANDIDATES * (stage.config.train.keep == "best")

    def _checkpoint_bytes(self, stage: Stage) -> float:
        return self.prices.weight_bytes + self._of(stage).trained_bytes * self._copies(stage)
