"""The things that vary: tasks, terms, towers, stages, evaluations and export formats. Each has a line here.

A line names its code as "module:name", so that settings can be checked without waiting for torch to import.
"""

import pkgutil
from typing import Any, NamedTuple


def resolve(code: str) -> Any:
    """Imports what a line of a table names."""
    return pkgutil.resolve_name(f"vtssl.{code}")


class Needs(NamedTuple):
    """What each record must have. This is all that a reader is told about the use of its data."""

    images: bool = False
    texts: bool = False
    labels: bool = False
    unpaired: bool = False
    """Whether a row may have a text and no image."""


class TaskEntry(NamedTuple):
    """A value of `data.pairs`."""

    code: str
    sides: tuple[str, ...]
    """The tower that encodes X, and the one that encodes S. With no second, S is a target that a head predicts."""
    signal: str
    """What reports call S."""
    preset: str
    """The preset that messages recommend for this task."""
    labels: bool = False
    unpaired: bool = False

    @property
    def needs(self) -> Needs:
        return Needs("image" in self.sides, "text" in self.sides, self.labels, self.unpaired)

    @property
    def encodes_signal(self) -> bool:
        return len(self.sides) == 2

    @property
    def has_retrieval(self) -> bool:
        """Whether images and texts meet in one space, so that validation can go by recall and heads can be fitted."""
        return self.sides == ("image", "text")

    @property
    def unused_sections(self) -> set[str]:
        """The sections of the settings that have no effect on this task."""
        images, texts, *_ = self.needs
        used = {"image": images, "augment": images, "views": images and not texts, "text": texts}
        used["decoder"] = self.has_retrieval
        return {section for section, is_used in used.items() if not is_used}


class TermEntry(NamedTuple):
    """A term of the loss. Its weight is the setting `objective.<name>`, and it is logged under its name."""

    code: str
    title: str
    meaning: str


class ExportEntry(NamedTuple):
    """A value of `vtssl export --format`. Its model card is export/templates/<name>.md.jinja."""

    code: str
    """The function that writes a model into a folder."""
    obstacle: str
    """The function that names what the format cannot hold of a model, if anything."""
    holds: str
    only: str | None = None
    """The side, if the format is of one tower."""


_IMAGE, _TEXT, _VIEWS = ("image",), ("text",), ("image", "image")
TASKS = {
    "caption": TaskEntry("tasks.captions:Captions", ("image", "text"), "caption", "coco"),
    "two_views": TaskEntry("tasks.views:TwoViews", _VIEWS, "other view", "simclr"),
    "same_class": TaskEntry("tasks.views:SameClass", _VIEWS, "other view", "omniglot", labels=True),
    "same_drawing": TaskEntry("tasks.views:SameDrawing", _VIEWS, "other view", "omniglot", labels=True),
    "rotation": TaskEntry("tasks.rotation:Rotation", _IMAGE, "rotation", "rotation"),
    "masked_tokens": TaskEntry("tasks.language:MaskedTokens", _TEXT, "masked tokens", "mlm"),
    "next_sentence": TaskEntry("tasks.language:NextSentence", _TEXT, "masked tokens", "mlm"),
    "sentence_order": TaskEntry("tasks.language:SentenceOrder", _TEXT, "masked tokens", "mlm"),
    "next_token": TaskEntry("tasks.language:NextToken", _TEXT, "next token", "causal-lm"),
    "image_label": TaskEntry("tasks.labels:ImageLabels", _IMAGE, "labels", "finetune", labels=True),
    "text_label": TaskEntry("tasks.labels:TextLabels", _TEXT, "labels", "finetune-text", labels=True),
}
# What `caption` becomes with a teacher.
DISTILLATION = TaskEntry("tasks.distillation:Distillation", ("image", "text"), "caption", "distill", unpaired=True)

# The heads of the towers that train alone, by the names under which models are saved.
PREDICTORS = {
    "rotation": "network.heads.predictor:RotationHead",
    "masked_tokens": "network.heads.language_model:MaskedLanguageModel",
    "next_sentence": "network.heads.language_model:SentencePairModel",
    "sentence_order": "network.heads.language_model:SentencePairModel",
    "next_token": "network.heads.language_model:CausalLanguageModel",
    "labels": "network.heads.classifier:Classifier",
}

TERMS = {
    "contrastive": TermEntry("tasks.terms.contrastive:Contrastive", "Contrastive term", "Keeps what both sides share."),
    "forward": TermEntry(
        "tasks.terms.forward:ImagePrediction", "Forward-predictive term", "Keeps what predicts the signal."
    ),
    "inverse": TermEntry(
        "tasks.terms.inverse:Inverse", "Inverse-predictive term", "Drops what the signal cannot predict."
    ),
    "distillation": TermEntry(
        "tasks.terms.distillation:Distillation", "Distillation term", "Learns the teacher's embeddings and scores."
    ),
}

# The first class of a side that recognises a model's name builds it, so the catch-all comes last.
TOWERS = {
    "image": [
        "network.towers.conv4:Conv4Tower",
        "network.towers.open_clip_halves:OpenClipImageTower",
        "network.towers.naflex:NaFlexTower",
        "network.towers.vision:VisionTower",
        "network.towers.timm_model:TimmTower",
    ],
    "text": [
        "network.towers.open_clip_halves:OpenClipTextTower",
        "network.towers.word_vectors:WordVectorTower",
        "network.towers.clip_text:ClipTextTower",
        "network.towers.sentence:SentenceTower",
        "network.towers.text:TextTower",
    ],
}

# The libraries whose image-text models `init` takes whole. Each is a module with recognises, read and write.
ALIGNED = {"open_clip": "network.published.from_open_clip", "transformers": "network.published.from_transformers"}

# The kinds of stage that `settings.plan.make_plan` may put in a plan.
STAGES = {
    "fit_heads": "training.fitted_heads:FitHeads",
    "fit_student": "training.student:FitStudent",
    "fit_text_head": "training.text_head:FitTextHead",
    "fit_classifier": "training.classes:FitClassifier",
    "train": "training.optimisation:Optimisation",
}

# Each writes eval/<name>.json. They run, and the report shows them, in this order.
EVALUATIONS = {
    "blanks": "evaluation.cloze:Cloze",
    "lean": "evaluation.bias:BiasDirection",
    "retrieval": "evaluation.retrieval:Retrieval",
    "attributes": "evaluation.attributes:Attributes",
    "captions": "evaluation.captions:Captioning",
    "classifier": "evaluation.finetuned:Classified",
    "zero_shot": "evaluation.zero_shot:ZeroShot",
    "pretext": "evaluation.pretext:Pretext",
    "finetuned": "evaluation.finetuned:FineTuned",
    "neighbours": "evaluation.neighbours:NearestNeighbour",
    "linear": "evaluation.probe:LinearProbe",
    "few_labels": "evaluation.few_labels:FewLabels",
    "shifts": "evaluation.shifts:Shifts",
    "information": "evaluation.information:Information",
}

EXPORTS = {
    "original": ExportEntry(
        "export.original:save_as_original",
        "export.formats:original",
        "the CLIP, SigLIP or open_clip model that the run began as, with its new weights",
    ),
    "sentence-transformers": ExportEntry(
        "export.router:save_as_router", "export.formats:router", "one model that encodes images and texts"
    ),
    "onnx": ExportEntry(
        "export.graphs:save_as_onnx", "export.formats:onnx", "a graph for each tower, with a file that runs them"
    ),
    "captioner": ExportEntry(
        "export.folders:save_as_captioner", "export.formats:captioner", "the image tower and the caption decoder"
    ),
    "timm": ExportEntry("export.folders:save_for_timm", "export.formats:timm", "the image tower", "image"),
    "transformers": ExportEntry(
        "export.folders:save_for_transformers", "export.formats:transformers", "the text tower", "text"
    ),
}

# Synthetic data sets that record what each image is made of: a file that marks one, and the function that reads it.
KNOWN_PARTS = {"annotations/scenes_*.json": "data.scenes:read_parts"}
