"""Captioning: how well the decoder's captions agree with an image's own, by pycocoevalcap's CIDEr and BLEU-4."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vtssl.data.records import Records
from vtssl.errors import CannotScore, InputError, needs_extra
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.features import readable
from vtssl.evaluation.neighbours import nearest_rows
from vtssl.evaluation.words import words_of
from vtssl.network.embedder import captioner_of
from vtssl.seeds import stable_hash
from vtssl.storage.runs import Result

_MOST_CIDER = 10


class Generated(NamedTuple):
    """The captioned images of the split that can be read, and the decoder's caption for each."""

    records: Records
    captions: list[str]


class Captioning(Evaluation):
    title, baseline = "Captions", "Shuffled"
    metrics = {
        "cider": "CIDEr",
        "bleu_4": "BLEU-4",
        "nearest_cider": "CIDEr of the nearest training image's caption",
        "nearest_bleu_4": "BLEU-4 of that caption",
    }
    counts = (
        "{images:,} {split} images got {distinct_captions:,} different captions. "
        "Shuffled is the same captions, given to the wrong images."
    )
    headlines = {"cider": "CIDEr of the captions that it writes"}
    # An untrained decoder never ends a caption, and so would take longest of all.
    scores_start = False

    def applies(self, context: Context) -> bool:
        return context.aligned and context.model.caption_decoder is not None and len(context.val.captions) > 0

    def run(self, context: Context) -> Result:
        try:
            score_captions(["a"], [["a"]])
        except InputError as error:  # Before the work, if the library is missing.
            raise CannotScore(str(error)) from None
        records, captions = generated(context)
        references, groups = [record.captions for record in records], bootstrap.groups_of(records)
        result = context.about(len(records)) | {"distinct_captions": len(set(captions))}
        result |= _figures("", captions, references, groups)
        order = np.random.default_rng(stable_hash(context.config.seed, "shuffled")).permutation(len(captions))
        ciders, bleu = score_captions([captions[row] for row in np.roll(order, 1)[order.argsort()]], references)
        result |= {"baseline_cider": float(ciders.mean()), "baseline_bleu_4": bleu}
        if nearest := _nearest_captions(context):
            result |= _figures("nearest_", nearest, references, groups)
        return result | {
            "generated": [{"image": n, "caption": c} for n, c in zip(records.names, captions, strict=True)]
        }


def generated(context: Context) -> Generated:
    """Every process must call this."""

    def generate() -> Generated:
        model, processes, records = context.model, context.processes, context.val_features.records
        if not (records := records.select(records.caption_counts() > 0)):
            raise InputError(f"No image of {records.source} that has a caption could be read.")
        images = map(records.image, range(len(records)))
        return Generated(
            records, readable(captioner_of(model), images, records, processes, 0, "Captioning")[1].tolist()
        )

    return context.once("generated", generate)


def score_captions(captions: Sequence[str], references: Sequence[Sequence[str]]) -> tuple[np.ndarray, float]:
    """Each caption's CIDEr, and the BLEU-4 of all. The library's own tokenizer needs Java, so `words_of` stands in."""
    with needs_extra("captioning"):
        from pycocoevalcap.bleu.bleu import Bleu
        from pycocoevalcap.cider.cider import Cider

    truth = {row: [" ".join(words_of(text)) for text in own] for row, own in enumerate(references)}
    written = {row: [" ".join(words_of(caption))] for row, caption in enumerate(captions)}
    if not any(map(any, truth.values())):
        raise CannotScore("The captions have no words to compare with.")
    return Cider().compute_score(truth, written)[1], float(Bleu(4).compute_score(truth, written, verbose=0)[0][3])


def _figures(prefix: str, captions: Sequence[str], references: Sequence[Sequence[str]], groups: np.ndarray) -> Result:
    ciders, bleu = score_captions(captions, references)
    cider = bootstrap.with_intervals({f"{prefix}cider": bootstrap.mean(ciders)}, groups, _MOST_CIDER)
    return cider | {f"{prefix}bleu_4": bleu}


def _nearest_captions(context: Context) -> list[str]:
    """For each captioned image, a caption of the training image whose features are nearest. It takes no decoder."""
    source = context.source
    if source.stream or not source.has_train or not len(source.train.captions):
        return []
    train, known, _ = context.features(source.train.select(source.train.caption_counts() > 0))
    val, z, _ = context.val_features
    nearest = (
        train[row]
        for row in nearest_rows(known, z[np.flatnonzero(val.caption_counts()).tolist()], context.model.device)
    )
    return [own[stable_hash(context.config.seed, image.name) % len(own)] for image, own, _ in nearest]
