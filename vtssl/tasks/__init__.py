"""What each value of `data.pairs` runs. A new task is a file here, a line of PAIRS, and its name in pairings.py."""

from typing import NamedTuple

from vtssl.data import usable
from vtssl.data.batching.samplers import ClassSampler, IndexSampler, LabelSampler
from vtssl.data.batching.sentences import SentencePairSampler, SentenceSampler
from vtssl.data.usable import Usable
from vtssl.tasks.base import Task
from vtssl.tasks.labels import Labels
from vtssl.tasks.masked_tokens import MaskedTokens
from vtssl.tasks.next_token import NextToken
from vtssl.tasks.rotation import Rotation
from vtssl.tasks.sentence_pairs import NextSentence, SentenceOrder


class Kind(NamedTuple):
    usable: Usable
    sampler: type[IndexSampler] = IndexSampler
    task: type[Task] | None = None
    two_images: bool = False


PAIRS = {
    "caption": Kind(usable.captioned),
    "two_views": Kind(usable.every),
    "same_class": Kind(usable.of_one_class, ClassSampler, two_images=True),
    "same_drawing": Kind(usable.of_one_class, ClassSampler),
    "rotation": Kind(usable.every, IndexSampler, Rotation),
    "masked_tokens": Kind(usable.with_text, SentenceSampler, MaskedTokens),
    "next_sentence": Kind(usable.with_two_sentences, SentencePairSampler, NextSentence),
    "sentence_order": Kind(usable.with_two_sentences, SentencePairSampler, SentenceOrder),
    "next_token": Kind(usable.with_text, SentenceSampler, NextToken),
    "image_label": Kind(usable.labelled, LabelSampler, Labels),
    "text_label": Kind(usable.labelled_texts, LabelSampler, Labels),
}
TASKS = {kind.task.name: kind.task for kind in PAIRS.values() if kind.task}
