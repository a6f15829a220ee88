"""Classifying images. Each way of doing so is a function that returns a `Scorer`, and `_scorer` chooses among them."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vtssl.console import log
from vtssl.data.records import as_captions, class_key
from vtssl.errors import InputError
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract_texts, finite, in_order
from vtssl.inference.gallery import Gallery
from vtssl.inference.stored_probe import Limits, OutdatedProbe, StoredProbe
from vtssl.storage.runs import Run

_THRESHOLD = 0.5
_AGAIN = "`vtssl linear-eval` fits it again."


class Scorer(NamedTuple):
    classes: list[str]
    exclusive: bool
    probabilities: Callable[[np.ndarray], np.ndarray]
    """From the images' features to (images, classes)."""
    limits: Limits | None = None


def classify_images(
    model: Embedder,
    gallery: Gallery,
    classes: Iterable[str] | None,
    prompt: str | None = None,
    allow_none: bool = False,
    multi_label: bool = False,
) -> Iterator[dict[str, Any]]:
    """A result for each image that can be read, in order. `prompt` replaces the run's probe.prompt."""
    blocks, scorer = gallery.extract(model.encoder("image")), _scorer(model, classes, prompt)
    if scorer.exclusive and (allow_none or multi_label):
        scorer = scorer._replace(limits=_limits(model, scorer.classes))
    return (
        {"image": gallery.name(row)} | result
        for rows, z in blocks
        for row, result in zip(rows, _results(scorer, finite(z), allow_none, multi_label), strict=True)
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


def _results(scorer: Scorer, z: np.ndarray, allow_none: bool, multi_label: bool) -> Iterator[dict[str, Any]]:
    probabilities = scorer.probabilities(z)
    fits = probabilities > _THRESHOLD
    is_known: np.ndarray = fits.sum(axis=1) > 0
    if limits := scorer.limits:
        closeness = limits.scores(z)
        is_known = closeness.max(axis=1) >= limits.floor
        # The best class is among an image's labels unless the image is of none, so that the two answers agree.
        is_best = probabilities == probabilities.max(axis=1, keepdims=True)
        fits = ((closeness >= limits.thresholds) | is_best) & is_known[:, None]
    for own, fitting, known in zip(probabilities, fits, is_known, strict=True):
        scores, order = dict(zip(scorer.classes, own.tolist(), strict=True)), (-own).argsort(kind="stable")
        best = scorer.classes[order[0]]
        result = {"label": best if known or not allow_none else None, "score": scores[best], "scores": scores}
        labels = [scorer.classes[column] for column in order[fitting[order]]]
        yield result | ({"labels": labels} if multi_label or not scorer.exclusive else {})


def _limits(model: Embedder, classes: list[str]) -> Limits:
    """Those of the model's classifier or of its probe, whichever knows all of these classes."""

    def probes() -> Iterator[StoredProbe]:
        yield from filter(None, [model.classifier()])
        if model.probe_file and model.probe_file.exists():
            yield current_probe(model, model.probe_file)

    for probe in probes():
        columns = {class_key(name): column for column, name in enumerate(probe.classes)}
        if probe.limits and columns.keys() >= set(map(class_key, classes)):
            return probe.limits.of_classes([columns[class_key(name)] for name in classes])
    raise InputError(
        "--allow-none and --multi-label take their thresholds from held-out images of these classes, and this model "
        "has none. Make a folder for each class, with two or more images in each and ten in all, and run `vtssl "
        "pretrain --config adapt --data.train FOLDERS`. For a run that has labelled data, `vtssl linear-eval` does too."
    )


def _scorer(model: Embedder, classes: Iterable[str] | None, prompt: str | None) -> Scorer:
    if classes is not None:
        return _by_names(model, class_names(classes), prompt or model.prompt())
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


def _by_names(model: Embedder, classes: list[str], prompt: str) -> Scorer:
    if "text" not in model.sides:
        raise InputError(
            "This model has no text tower, so it cannot classify by names. "
            "Leave the classes out to use its fine-tuned layer or its linear probe."
        )
    from scipy.special import softmax  # A search should not wait for it.

    prompts = [prompt.replace("{}", name) for name in as_captions(classes)]
    texts = model.project(in_order(extract_texts(model.encoder("text"), prompts), len(prompts)), "text")
    return Scorer(classes, True, lambda z: softmax(model.logits(model.project(z, "image") @ texts.T), axis=1))


def current_probe(model: Embedder, file: Path) -> StoredProbe:
    probe = StoredProbe.read(file)
    if probe.weights not in (None, model.identity()):
        raise OutdatedProbe(f"{file} was fitted to other weights. {_AGAIN}")
    if probe.weights is None and not Run(file.parents[1]).model.exists():
        log.warning(f"Whether {file} is of today's weights cannot be known. {_AGAIN}")
    return probe


def _by_probe(model: Embedder, file: Path) -> Scorer:
    probe = current_probe(model, file)

    def probabilities(z: np.ndarray) -> np.ndarray:
        if probe.modality != "image" or probe.weight.shape != (len(probe.classes), z.shape[1]):
            raise InputError(f"{file} was not fitted to this model's image features. {_AGAIN}")
        return probe.probabilities(z)

    return Scorer(probe.classes, probe.exclusive, probabilities)
