"""`train.minutes`: the stages, images, captions, resolution and steps that fit into so many seconds."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vtssl.settings.costs import FEW_CAPTIONS, Costs
from vtssl.settings.plan import Stage
from vtssl.settings.schema import Layer

_FEWEST_IMAGES, _FEWEST_TO_VALIDATE, _FEWEST_STEPS = 100, 64, 10
# Up to about so many images, more of them with the heads alone gain as much as blocks that train.
_ENOUGH_FOR_BLOCKS = 5000
_VALIDATING, _PASSES_TO_VALIDATE = 0.18, 5
# With train.fit_to_data, spare time goes to more epochs, up to so many times the usual number.
_LONGEST = 2
_MOST_VALIDATIONS = 4
# A stage is worth repeating with so many times the images.
_MORE = 1.25


class _Way(NamedTuple):
    """Stages to try, with as many images as fit."""

    stages: Sequence[Stage]
    fewest: int
    is_thrifty: bool = True
    """Whether it does with two captions of an image."""
    is_small: bool = True
    is_short: bool = False
    """Whether it trains as little as is of use, on the `fewest` images, and gets more steps if there is time."""
    time_share: float = 1


@dataclass(frozen=True)
class Schedule:
    """`costs.plan` has the stages that the run would have with no limit."""

    costs: Costs
    seconds: float
    done: tuple[Stage, ...] = ()

    def stages(self, has_paid: bool = True) -> list[Stage]:
        """Those that follow `done`. `has_paid` is whether the last of those gave a better model."""
        planned: list[Stage] = []
        while found := next(filter(None, (self._largest(planned, way) for way in self._ways(planned, has_paid))), None):
            planned, has_paid = planned + found, True
            if planned[-1].blocks >= self._usual[-1].blocks:
                planned = self._stretched(planned)
        return planned and self._stretched(planned)

    def least_seconds(self) -> float:
        """What the cheapest plan that is of any use takes."""
        return min(self._seconds(self._built([], way, way.fewest)) / way.time_share for way in self._ways([], True))

    def _ways(self, planned: list[Stage], has_paid: bool) -> Iterator[_Way]:
        """From the best to the cheapest."""
        before, every = [*self.done, *planned], self._every
        trained = [own for own in before if own.trains]
        left = [own for own in self._usual if not any(_covers(earlier, own) for earlier in before)]
        fits = [own for own in left if not own.trains]
        heads = [own for own in self._usual[:-1] if own.trains and not own.blocks]
        fewest, had = min(every, _FEWEST_IMAGES), max((own.images or every for own in before), default=0)
        more = min(every, math.ceil(_MORE * had))
        if left:
            yield _Way(left, every, is_thrifty=False, is_small=False)
        if not self.costs.prices.image:  # With no cache, fewer images save nothing but in a fit.
            had = every
            yield from [_Way(fits, fewest, False, False, time_share=1 / 3)] if fits else ()
        elif left:
            yield _Way(left, every, is_thrifty=False)
            yield _Way(left, min(every, max(had, _ENOUGH_FOR_BLOCKS)))
            if heads and not trained:
                # Images that are encoded already are worth more than further epochs on a part of them.
                yield from [_Way(heads, had), _Way(heads, had, is_short=True)] if had and not fits else ()
                yield _Way(fits + heads, fewest)
            elif heads and had < min(_ENOUGH_FOR_BLOCKS, every / _MORE):
                yield _Way(heads, more)
            yield _Way(fits or left, fewest if fits or not heads else had)
        elif trained and had < every:
            yield _Way(self._usual[-1:], more)
        if fits or not self._usual[-1].trains or (heads and not trained):
            return
        last = trained[-1] if trained and not left else self._usual[-1]
        if has_paid and not left and self._drawn(before, last) >= self._usual_pairs:
            yield from (_Way([deeper], every, False, False) for deeper in self._deeper(last))
        if left or has_paid or not self._is_free:
            yield _Way([last], had or fewest, is_thrifty=bool(before and before[-1].captions), is_short=True)

    def _deeper(self, last: Stage) -> Iterator[Stage]:
        """Twice the blocks, with smaller steps, since earlier blocks hold what the model knows in general."""
        plan, config, blocks = self.costs.plan, self.costs.plan.config, self.costs.prices.blocks
        is_set = plan.is_set_by_user(
            "image.trainable_blocks", "text.trainable_blocks", "image.lora_rank", "text.lora_rank"
        )
        if self._is_free and config.train.keep == "best" and not is_set and 0 < last.blocks < blocks:
            more, usual = min(blocks, 2 * int(last.blocks)), self._usual[-1]
            own: Layer = {"image.trainable_blocks": more, "train.lr": config.train.lr * usual.blocks / more}
            if config.text.trainable_blocks:
                own["text.trainable_blocks"] = round(config.text.trainable_blocks * more / usual.blocks)
            yield usual._replace(config=config.changed(own))

    def _largest(self, planned: list[Stage], way: _Way) -> list[Stage]:
        def is_too_long(images: int) -> bool:
            return self._seconds(planned + self._built(planned, way, images)) > self.seconds * way.time_share

        sizes = range(way.fewest, (way.fewest if way.is_short else self._every) + 1)
        fitting = bisect.bisect_left(sizes, True, key=is_too_long)
        found = self._built(planned, way, sizes[fitting - 1]) if fitting else []
        is_spent = way.is_short and found and not 0 < found[-1].steps <= self._most_steps(planned, found[-1])
        return [] if is_spent else found

    def _built(self, planned: list[Stage], way: _Way, images: int) -> list[Stage]:
        plan, before, built = self.costs.plan, [*self.done, *planned], []
        size = plan.config.data.image_size
        if before:  # The weights are those of this size now.
            size = before[-1].config.data.image_size
        elif way.is_small:
            size = self._smaller_size or size
        has_spare_captions = plan.data.most_captions > FEW_CAPTIONS and not plan.is_set_by_user(
            "data.captions_per_image"
        )
        captions = FEW_CAPTIONS if way.is_thrifty and has_spare_captions and self.costs.prices.text else None
        for stage in way.stages:
            own = min(images, self._every if way.is_short else stage.images or self._every)
            batch = plan.batch_size_for(own)
            changes: Layer = {"data.image_size": size, "train.batch_size": batch}
            if captions:
                changes["data.captions_per_image"] = min(captions, stage.config.data.captions_per_image)
            pairs = stage.steps * stage.config.train.batch_size * own / (stage.images or self._every)
            steps = math.ceil(pairs / batch)
            if way.is_short:
                steps = (
                    math.ceil(own / batch) if self._is_free and before else min(_FEWEST_STEPS, self._usual[-1].steps)
                )
            is_part = own < self._every and not (plan.data.is_stream or (stage.trains and not self.costs.prices.image))
            parts = own if is_part else None, captions or stage.captions, self._val_images
            built.append(Stage(stage.name, steps, stage.config.changed(changes), *parts))
        return built

    def _stretched(self, planned: list[Stage]) -> list[Stage]:
        """The last stage takes what time is left, up to its most steps."""
        *others, last = planned
        if not last.trains:
            return planned
        counts = range(last.steps, self._most_steps(others, last) + 1)

        def lengthened(steps: int) -> list[Stage]:
            epochs = steps * last.config.train.batch_size / (last.images or self._every)
            if not self._is_free or self.costs.plan.is_set_by_user("train.validate_every"):
                return [*others, last._replace(steps=steps)]
            every = {"train.validate_every": max(1, math.ceil(epochs / _MOST_VALIDATIONS))}
            return [*others, last._replace(steps=steps, config=last.config.changed(every))]

        fitting = bisect.bisect_left(counts, True, key=lambda steps: self._seconds(lengthened(steps)) > self.seconds)
        return lengthened(counts[fitting - 1]) if fitting else planned

    def _most_steps(self, planned: list[Stage], stage: Stage) -> int:
        """What is left of the epochs at this stage's depth, for its images."""
        share = (stage.images or self._every) / self._every
        same = [own for own in (*self.done, *planned) if own.images == stage.images]
        pairs = self._usual_pairs * share * (_LONGEST if self._is_free else 1) - self._drawn(same, stage)
        return math.ceil(pairs / stage.config.train.batch_size)

    def _drawn(self, stages: Sequence[Stage], like: Stage) -> int:
        return sum(
            own.steps * own.config.train.batch_size for own in stages if own.trains and own.blocks == like.blocks
        )

    def _seconds(self, planned: list[Stage]) -> float:
        return sum(self.costs.seconds([*self.done, *planned], len(self.done)))

    @property
    def _val_images(self) -> int | None:
        """As many as a share of the time allows. Since other images must be scored anew, only a doubling counts."""
        prices, data = self.costs.prices, self.costs.plan.data
        encoding = (
            prices.image * (1.5 if self._smaller_size else 1) + min(FEW_CAPTIONS, data.most_captions) * prices.text
        )
        each = encoding + _PASSES_TO_VALIDATE * prices.forward
        count = max(_FEWEST_TO_VALIDATE, int(_VALIDATING * self.seconds / each))
        if self.done and count < 2 * (self.done[-1].val_images or data.val_examples):
            return self.done[-1].val_images
        return count if count < data.val_examples and data.unit == "images" else None

    @property
    def _smaller_size(self) -> int | None:
        """Only for images that lose no detail by it. Others lose more than training on twice as many wins back."""
        plan, size = self.costs.plan, self.costs.prices.smaller_size
        is_free = self._usual[0].name == "fit_text_head" and not plan.is_set_by_user("data.image_size")
        return size if is_free and size and plan.data.side and plan.data.side <= size else None

    @property
    def _usual(self) -> tuple[Stage, ...]:
        return self.costs.plan.stages

    @property
    def _every(self) -> int:
        return self.costs.plan.data.examples

    @property
    def _usual_pairs(self) -> int:
        return self._usual[-1].steps * self._usual[-1].config.train.batch_size

    @property
    def _is_free(self) -> bool:
        """Whether the length of training is vtssl's to choose."""
        plan = self.costs.plan
        return plan.config.train.fit_to_data and not plan.is_set_by_user("train.epochs", "train.steps")


def _covers(earlier: Stage, stage: Stage) -> bool:
    if not stage.trains:
        return earlier.trains or earlier.name == stage.name
    return earlier.trains and earlier.blocks >= stage.blocks
