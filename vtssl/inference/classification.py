"""Classifying images: by class names alone, by a fine-tuned layer, or by a run's linear probe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import functional as F

from vtssl.console import log
from vtssl.data.records import as_captions
from vtssl.errors import InputError
from vtssl.network.identity import weights_identity
from vtssl.network.heads.classifier import Classifier
from vtssl.inference.stored_probe import OutdatedProbe, StoredProbe
from vtssl.inference.encoding import encode_rows
from vtssl.inference.gallery import Gallery
from vtssl.storage.runs import Run
from vtssl.settings.sections import Probe

if TYPE_CHECKING:
    from vtssl.network.model import Model

_THRESHOLD = 0.5


class _Scorer(NamedTuple):
    classes: list[str]
    exclusive: bool
    probabilities: Callable[[Tensor], Tensor]
    """From features Z_X to (images, classes)."""


def classify_images(
    model: Model, gallery: Gallery, classes: Iterable[str] | None, prompt: str | None = None
) -> Iterator[dict[str, Any]]:
    """A result for each image that can be read, in order. `prompt` replaces the run's probe.prompt."""
    model.needed_image_tower()
    scorer = _trained(model) if classes is None else _by_names(model, class_names(classes), prompt or _prompt(model))
    return _classified(model, gallery, scorer)


def _classified(model: Model, gallery: Gallery, scorer: _Scorer) -> Iterator[dict[str, Any]]:
    classified = 0
    for rows, z in encode_rows(model, gallery, range(len(gallery.images))):
        classified += len(rows)
        for row, probabilities in zip(rows, scorer.probabilities(z).tolist(), strict=True):
            scores = dict(zip(scorer.classes, probabilities, strict=True))
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
            labels = {} if scorer.exclusive else {"labels": [name for name in ranked if scores[name] > _THRESHOLD]}
            yield {
                "image": gallery.name(row),
                "label": ranked[0],
                "score": scores[ranked[0]],
                "scores": scores,
            } | labels
    if gallery.images and not classified:
        raise gallery.none_readable()


def class_names(classes: Iterable[str]) -> list[str]:
    """The names without blanks and repeats. One text is split at its commas."""
    given = classes.split(",") if isinstance(classes, str) else list(classes)
    if others := [name for name in given if not isinstance(name, str)]:
        raise InputError(f"The class {others[0]!r} is not a string. Classes are given by their names.")
    names = list(dict.fromkeys(filter(None, map(str.strip, given))))
    if len(names) < 2:
        raise InputError(f"Name at least two classes to choose between, such as cat,dog. These are: {names}.")
    return names


def _prompt(model: Model) -> str:
    """The prompt with which the model's run is evaluated."""
    run = Run(model.probe_file.parents[1]) if model.probe_file else None
    return run.read_config().probe.prompt if run and run.description.exists() and run.config.exists() else Probe.prompt


def _by_names(model: Model, classes: list[str], prompt: str) -> _Scorer:
    if model.text_tower is None:
        raise InputError(
            "This model has no text tower, so it cannot classify by names. "
            "Leave the classes out to use its fine-tuned layer or its linear probe."
        )
    texts = model.encode_texts([prompt.replace("{}", name) for name in as_captions(classes)], projected=True)
    return _Scorer(classes, True, lambda z: model.logits(model.project(z, "image") @ texts.T).softmax(dim=1))


def _trained(model: Model) -> _Scorer:
    if isinstance(model.task, Classifier):
        return _Scorer(model.classes, model.classifier.exclusive, model.classify)
    if model.probe_file and model.probe_file.exists():
        return _by_probe(model.probe_file, model)
    by_names = "name them with --classes a,b (in Python, classes=), " if model.text_tower is not None else ""
    raise InputError(
        f"This model has no classes of its own. Either {by_names}fit a probe with `vtssl linear-eval RUN`, "
        "or fine-tune it with `vtssl pretrain --config finetune`."
        + ("" if model.probe_file else " A published model's probe is in the folder that linear-eval names. Use that.")
    )


def _by_probe(file: Path, model: Model) -> _Scorer:
    probe, width = StoredProbe.read(file), model.needed_image_tower().width
    if probe.weights not in (None, weights_identity(model)):
        raise OutdatedProbe(f"{file} was fitted to other weights. `vtssl linear-eval` fits it again.")
    if probe.weights is None and not Run(file.parents[1]).model.exists():
        log.warning(f"Whether {file} is of today's weights cannot be known. `vtssl linear-eval` fits it again.")
    if probe.modality != "image" or probe.weight.shape != (len(probe.classes), width):
        raise InputError(f"{file} was not fitted to this model's image features. `vtssl linear-eval` fits it again.")

    def probabilities(z: Tensor) -> Tensor:
        logits = F.linear(z.to(probe.weight), probe.weight, probe.bias.to(probe.weight))
        return logits.softmax(dim=1) if probe.exclusive else logits.sigmoid()

    return _Scorer(probe.classes, probe.exclusive, probabilities)
