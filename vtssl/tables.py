"""What each value of `data.pairs` means, as far as that needs no torch. `vtssl.tasks` has the rest."""

from typing import Literal, NamedTuple

Pairs = Literal[
    "caption",
    "two_views",
    "same_class",
    "same_drawing",
    "rotation",
    "masked_tokens",
    "next_sentence",
    "sentence_order",
    "next_token",
    "image_label",
    "text_label",
]


class Pairing(NamedTuple):
    sides: tuple[str, ...]
    """The tower that reads X, and the one that reads S. With no second, S is a target that a head predicts."""
    signal: str
    """What S is, in a reader's words."""
    preset: str
    labelled: bool = False
    """The pairs depend on the labels."""

    @property
    def has_target(self) -> bool:
        return len(self.sides) == 1

    @property
    def reads_images(self) -> bool:
        return "image" in self.sides


PAIRINGS = {
    "caption": Pairing(("image", "text"), "caption", "coco"),
    "two_views": Pairing(("image", "image"), "other view", "simclr"),
    "same_class": Pairing(("image", "image"), "other view", "omniglot", labelled=True),
    "same_drawing": Pairing(("image", "image"), "other view", "omniglot", labelled=True),
    "rotation": Pairing(("image",), "rotation", "rotation"),
    "masked_tokens": Pairing(("text",), "masked tokens", "mlm"),
    "next_sentence": Pairing(("text",), "masked tokens", "mlm"),
    "sentence_order": Pairing(("text",), "masked tokens", "mlm"),
    "next_token": Pairing(("text",), "next token", "causal-lm"),
    "image_label": Pairing(("image",), "labels", "finetune", labelled=True),
    "text_label": Pairing(("text",), "labels", "finetune-text", labelled=True),
}

EVALUATIONS = ("linear", "retrieval", "zero_shot", "neighbours", "finetuned", "pretext", "blanks", "lean")
INFORMATION = "information"
RESULTS = (*EVALUATIONS, INFORMATION)
