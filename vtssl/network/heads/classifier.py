"""The linear classifier of a fine-tuned tower."""

from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from vtssl.data.records import Records
from vtssl.errors import InputError
from vtssl.formats.files import write_json
from vtssl.network.heads.predictor import Predictor, Targets, at_targets
from vtssl.network.towers.base import Tower
from vtssl.objectives.predictive import frequency_logits
from vtssl.settings.config import Config


class Classifier(Predictor):
    """One logit for each class. `exclusive` classes share a softmax; otherwise each has a sigmoid."""

    def __init__(self, tower: Tower, classes: list[str], exclusive: bool) -> None:
        super().__init__(tower)
        self.classes, self.exclusive = classes, exclusive
        self.linear = nn.Linear(tower.width, len(classes))

    @classmethod
    def build(cls, tower: Tower, config: Config, records: Records | None, earlier: Predictor | None) -> Self:
        """Starts out predicting the class frequencies, so that the first steps do not bend the tower to learn them."""
        assert records is not None
        if len(records.classes) < 2:
            raise InputError(f"Fine-tuning needs two classes or more, and {records.source} has only one.")
        head, counts = cls(tower, records.classes, not records.multi_label), torch.from_numpy(records.class_counts())
        with torch.no_grad():
            head.linear.weight.zero_()
            head.linear.bias.copy_(frequency_logits(counts, len(records), head.exclusive))
        return head

    def arguments(self) -> dict[str, Any]:
        return {"classes": self.classes, "exclusive": self.exclusive}

    def export(self, folder: Path) -> None:
        safetensors.torch.save_file(self.linear.state_dict(), folder / "classifier.safetensors")
        write_json(folder / "classes.json", {"classes": self.classes})

    def example(self, tower: Tower) -> tuple[Any, Targets]:
        targets = torch.arange(2) if self.exclusive else torch.eye(2, len(self.classes), dtype=torch.bool)
        return tower.example(), {"forward": targets}

    def forward(self, tower: Tower, x: Any, s: Targets) -> dict[str, Tensor]:
        return {"forward": at_targets(self.linear(tower.features(x)), s["forward"])}
