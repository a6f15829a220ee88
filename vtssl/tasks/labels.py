"""Fine-tuning: S is an image's or a text's label, or its set of labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from vtssl.data.batching.batch import Batch, Collator, Pair
from vtssl.data.batching.samplers import Sample
from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.objectives.predictive import frequency_logits
from vtssl.settings.config import Config
from vtssl.tasks.base import IGNORED, Targets, Task, at_targets, batch_of, stacked
from vtssl.tasks.images import ImageCollator
from vtssl.towers.base import Tower
from vtssl.towers.image import ImageTower
from vtssl.towers.tokenizer import Tokenizer


class Labels(Task):
    name = "labels"

    def __init__(self, tower: Tower, classes: list[str], exclusive: bool) -> None:
        super().__init__(tower)
        self.classes, self.exclusive = classes, exclusive
        self.linear = nn.Linear(tower.width, len(classes))

    @classmethod
    def build(cls, tower: Tower, config: Config, records: Records | None, earlier: Task | None) -> Self:
        """It starts as the class frequencies, so that the first steps do not bend the tower to learn them."""
        assert records is not None
        if len(records.classes) < 2:
            raise InputError(f"Fine-tuning needs two classes or more, and {records.source} has only one.")
        task = cls(tower, records.classes, not records.multi_label)
        with torch.no_grad():
            task.linear.weight.zero_()
            task.linear.bias.copy_(
                frequency_logits(torch.from_numpy(records.class_counts()), len(records), task.exclusive)
            )
        return task

    def arguments(self) -> dict[str, Any]:
        return {"classes": self.classes, "exclusive": self.exclusive}

    def collator(self, tower: Any, config: Config, training: bool) -> Collator:
        target = partial(_target, {name: index for index, name in enumerate(self.classes)}, self.exclusive)
        if isinstance(tower, ImageTower):
            return ImageCollator(tower.resize, config, training, target)
        return _Texts(tower.tokenizer, target)

    def example(self, tower: Tower) -> tuple[Any, Targets]:
        targets = torch.arange(2) if self.exclusive else torch.eye(2, len(self.classes), dtype=torch.bool)
        return tower.example(), {"forward": targets}

    def forward(self, tower: Tower, x: Any, s: Targets) -> dict[str, Tensor]:
        return {"forward": at_targets(self.linear(tower(x)), s["forward"])}


def _target(columns: dict[str, int], exclusive: bool, sample: Sample) -> Tensor:
    """A validation set may have classes that training does not."""
    known = [columns[label] for label in sample.labels if label in columns]
    if exclusive:
        return torch.tensor(known[0] if len(known) == 1 else IGNORED)
    return torch.zeros(len(columns), dtype=torch.bool).index_fill(0, torch.tensor(known, dtype=torch.long), True)


class _Texts:
    def __init__(self, tokenizer: Tokenizer, target: Callable[[Sample], Tensor]) -> None:
        self._tokenizer, self._target = tokenizer, target

    def make(self, sample: Sample) -> Pair:
        return Pair(" ".join(sample.captions), self._target(sample), ())

    def collate(self, pairs: Sequence[Pair]) -> Batch:
        return batch_of(self._tokenizer([pair.x for pair in pairs]), {"forward": stacked(pairs)})
