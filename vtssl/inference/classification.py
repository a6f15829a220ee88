"""Classifying images. Each way of doing so is a function that returns a `Scorer`, and `_scorer` chooses among them."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from vtssl.console import log
from vtssl.data.records import as_captions
from vtssl.errors import InputError
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract_texts, finite, in_order
from vtssl.inference.gallery import Gallery
from vtssl.inference.stored_probe import OutdatedProbe, StoredProbe
from vtssl.settings.sections import Probe
from vtssl.storage.runs import Run

_THRESHOLD = 0.5


class Scorer(NamedTuple):
    classes: list[str]
    exclusive: bool
    probabilities: Callable[[np.ndarray], np.ndarray]
    """From the images' features to (images, classes)."""


def classify_images(
    model: Embedder, gallery: Gallery, classes: Iterable[str] | None, prompt: str | None = None
) -> Iterator[dict[str, Any]]:
    """A result for each image that can be read, in order. `prompt` replaces the run's probe.prompt."""
    blocks, scorer = gallery.extract(model.encoder("image")), _scorer(model, classes, prompt)
    return (
        {"image": gallery.name(row)} | _result(scorer, probabilities)
        for rows, z in blocks
        for row, probabilities in zip(rows, scorer.probabilities(finite(z)).tolist(), strict=True)
    )


def class_names(classes: Iterable[str]) -> list[str]:
    """The names without blanks and repeats. One text is split at its commas."""
    given = classes.split(",") if isinstance(classes, str) else list(classes)
    if others := [name for name in given if not isinstance(name, str)]:
        raise InputError(f"The class {others[0]!r} is not a string. Classes are given by their names.")
    names = list(dict.fromkeys(filter(None, map(str.strip, given))))
    if len(names) < 2:
        raise InputError(f"Name at least two classes to choose between, such as cat,dog. These are: {names}.")
    return names


def _result(scorer: Scorer, probabilities: list[float]) -> dict[str, Any]:
    scores = dict(zip(scorer.classes, probabilities, strict=True))
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    labels = {} if scorer.exclusive else {"labels": [name for name in ranked if scores[name] > _THRESHOLD]}
    return {"label": ranked[0], "score": scores[ranked[0]], "scores": scores, **labels}


def _scorer(model: Embedder, classes: Iterable[str] | None, prompt: str | None) -> Scorer:
    if classes is not None:
        return _by_names(model, class_names(classes), prompt or _prompt(model))
    if layer := model.classifier():
        return Scorer(layer.classes, layer.exclusive, layer.probabilities)
    if model.probe_file and model.probe_file.exists():
        return _by_probe(model, model.probe_file)
    by_names = "name them with --classes a,b (in Python, classes=), " if "text" in model.sides else ""
    raise InputError(
        f"This model has no classes of its own. Either {by_names}fit a probe with `vtssl linear-eval RUN`, "
        "or fine-tune it with `vtssl pretrain --config finetune`."
        + ("" if model.probe_file else " A published model's probe is in the folder that linear-eval names. Use that.")
    )


def _prompt(model: Embedder) -> str:
    """The prompt with which the model's run is evaluated."""
    run = Run(model.probe_file.parents[1]) if model.probe_file else None
    return run.read_config().probe.prompt if run and run.description.exists() and run.config.exists() else Probe.prompt


def _by_names(model: Embedder, classes: list[str], prompt: str) -> Scorer:
    if "text" not in model.sides:
        raise InputError(
            "This model has no text tower, so it cannot classify by names. "
            "Leave the classes out to use its fine-tuned layer or its linear probe."
        )
    prompts = [prompt.replace("{}", name) for name in as_captions(classes)]
    texts = model.project(in_order(extract_texts(model.encoder("text"), prompts), len(prompts)), "text")
    return Scorer(classes, True, lambda z: softmax(model.logits(model.project(z, "image") @ texts.T), axis=1))


def _by_probe(model: Embedder, file: Path) -> Scorer:
    probe, again = StoredProbe.read(file), "`vtssl linear-eval` fits it again."
    if probe.weights not in (None, model.identity()):
        raise OutdatedProbe(f"{file} was fitted to other weights. {again}")
    if probe.weights is None and not Run(file.parents[1]).model.exists():
        log.warning(f"Whether {file} is of today's weights cannot be known. {again}")

    def probabilities(z: np.ndarray) -> np.ndarray:
        if probe.modality != "image" or probe.weight.shape != (len(probe.classes), z.shape[1]):
            raise InputError(f"{file} was not fitted to this model's image features. {again}")
        return probe.probabilities(z)

    return Scorer(probe.classes, probe.exclusive, probabilities)
