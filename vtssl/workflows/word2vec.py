"""`vtssl word2vec`. gensim does the training and answers the analogies."""

import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vtssl.console import Bar, log, say_next
from vtssl.data.sources.readers.text import read_lines
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError, needs_extra
from vtssl.formats.files import atomic
from vtssl.network.towers.tokenizer import encodable
from vtssl.network.towers.word_vectors import is_binary, word_splitter
from vtssl.registry import Needs
from vtssl.settings.config import Config

Questions = dict[str, list[list[str]]]


def read_analogies(path: Path, encoding: str) -> Questions:
    sections: Questions = {}
    name = "questions"
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), start=1):
        if line.startswith(":"):
            name = line[1:].strip()
        elif len(words := unicodedata.normalize("NFC", line).split()) == 4:
            sections.setdefault(name, []).append(words)
        elif words:
            raise InputError(f"{path}, line {number} has {len(words)} words. Give four, such as: man woman king queen")
    if not sections:
        raise InputError(f"{path} has no questions.")
    return sections


class Recipe(NamedTuple):
    method: str
    dimensions: int
    window: int
    min_count: int
    epochs: int


def train_vectors(config: Config, recipe: Recipe, out: Path) -> None:
    """Trains on the training split alone, so that a run on the same source is still validated on unseen text."""
    with needs_extra("word2vec"):
        from gensim.models import Word2Vec
    if out.exists():
        raise InputError(f"{out} exists. Delete it, or choose another --out.")
    records = Splits(config.data, Needs(texts=True)).train
    # With a second thread, the same seed would give other vectors.
    model = Word2Vec(
        sg=recipe.method == "skip-gram",
        vector_size=recipe.dimensions,
        window=recipe.window,
        min_count=recipe.min_count,
        seed=config.seed,
        workers=1,
    )
    with atomic(out) as partial, Bar("Training word vectors", len(records.captions) * (recipe.epochs + 1)) as bar:
        sentences = _Sentences(records.captions, bar)
        model.build_vocab(sentences)
        if len(model.wv) < 2:
            raise InputError(
                f"{records.source} has {len(model.wv)} words that occur {recipe.min_count} times. Lower --min-count."
            )
        model.train(sentences, total_examples=model.corpus_count, epochs=recipe.epochs)
        model.wv.save_word2vec_format(str(partial), binary=is_binary(out))
    log.info(f"Wrote {len(model.wv):,} vectors from {len(records.captions):,} sentences.")
    say_next("pretrain", "--text.name", out)


def score_analogies(vectors: Any, questions: Questions) -> dict[str, tuple[int, int, int]]:
    """For each section: the questions, those whose four words have vectors, and those answered right."""
    with tempfile.TemporaryDirectory() as folder:
        # gensim passes over a line that it cannot read, so it gets a clean copy.
        lines = (line for asked in questions.values() for line in (": section", *map(" ".join, asked)))
        (clean := Path(folder, "questions.txt")).write_text("\n".join(lines) + "\n", encoding="utf-8")
        _, sections = vectors.evaluate_word_analogies(str(clean), restrict_vocab=len(vectors))
    return {
        name: (len(asked), len(section["correct"]) + len(section["incorrect"]), len(section["correct"]))
        for (name, asked), section in zip(questions.items(), sections, strict=False)
    }


class _Sentences:
    """Sentences as lists of words, split as the tower splits them. gensim reads them once for each epoch."""

    def __init__(self, sentences: Any, bar: Bar) -> None:
        self._sentences, self._bar, self._splitter = sentences, bar, word_splitter([])

    def __iter__(self) -> Iterator[list[str]]:
        for sentence in self._sentences:
            plain = self._splitter.normalizer.normalize_str(encodable(sentence))
            yield [word for word, _ in self._splitter.pre_tokenizer.pre_tokenize_str(plain)]
            self._bar.advance()
