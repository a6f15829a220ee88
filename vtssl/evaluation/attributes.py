"""What a table's columns allow: search by attribute, such as "red heels", and recall for each value of a column."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from vtssl.data.records import Records, as_captions
from vtssl.errors import CannotScore
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.columns import MOST_VALUES, Column, describing_columns
from vtssl.evaluation.context import Context
from vtssl.evaluation.features import text_features
from vtssl.evaluation.retrieval import MOST_IMAGES, chance_recall
from vtssl.storage.runs import Result

PRECISION_AT, RECALL_AT = 10, 5
# Among fewer images, the first ten are too much of all.
_FEWEST_IMAGES = 30
_FEWEST_RELEVANT, _LARGEST_SHARE = 5, 0.9
# How far down a ranking a resample may have to go for its ten images.
_DEPTH = 200


class Query(NamedTuple):
    text: str
    kind: str
    """The column, or the two, that it is made of."""
    relevant: np.ndarray
    """The images that fit it."""
    judged: np.ndarray
    """A mask of the images that are searched. One with an empty cell is neither right nor wrong."""


class Attributes(Evaluation):
    title, baseline = "Search by attribute", "Chance"
    metrics = {"precision_at_10": "Precision at 10", "query_precision": "Precision", "recall_at_5": "Recall at 5"}
    # They are of one query or one value, as in recall_at_5/colour=Red.
    details = ("query_precision", "recall_at_5")
    counts = (
        "The mean over {queries:,} queries that are made of the columns' values, among {images:,} {split} images. "
        "For the {short_queries:,} that fewer than ten images fit, only as many results count as there are such images."
    )
    headlines = {"precision_at_10": "of the first ten results fit a search by attribute"}

    def applies(self, context: Context) -> bool:
        if not context.aligned or len(context.val) < _FEWEST_IMAGES:
            return False
        _, groups, columns = _table(context, context.val)
        return bool(columns and (len(context.val.captions) or attribute_queries(columns, groups)))

    def run(self, context: Context) -> Result:
        model, (records, z, _) = context.model, context.val_features
        rows, groups, columns = _table(context, records)
        result = context.about(len(rows)) | {f"values/{_name(column)}": column.distinct for column in columns}
        if queries := attribute_queries(columns, groups):
            texts = model.project(text_features(model, [query.text for query in queries], context.processes), "text")
            result |= score_queries(queries, texts.numpy(), model.project(z[rows], "image").numpy(), groups)
        if len(records.captions) and len(records) <= MOST_IMAGES:
            result |= _recall_by_value(context, columns, rows)
        elif not queries:
            raise CannotScore(f"No value of a column of {records.source} has {_FEWEST_RELEVANT} images.")
        return result


def _table(context: Context, records: Records) -> tuple[list[int], np.ndarray, list[Column]]:
    """The row of each distinct image, and their groups and columns."""

    def read() -> tuple[list[int], np.ndarray, list[Column]]:
        rows = np.unique(records.first_copies()).tolist()
        groups = bootstrap.groups_of(records)[rows]
        return rows, groups, describing_columns(records, rows, groups)

    return context.once(f"columns of {len(records)} records", read)


def attribute_queries(columns: Sequence[Column], groups: np.ndarray) -> list[Query]:
    """Each value alone, and the values of each other column before those of the one that says what a thing is."""
    if not (columns := [column for column in columns if column.searchable()]):
        return []
    head = max(columns, key=lambda column: (column.place, column.distinct))
    others = sorted((column for column in columns if column is not head), key=lambda column: column.place)
    singles = (
        Query(_text(column.values[index]), column.name, np.flatnonzero(column.has[index]), column.known)
        for column in (head, *others)
        for index in column.searchable()
    )
    pairs = (query for column in others if not column.is_noun for query in _pairs(column, head))
    found: dict[str, Query] = {}
    for query in (*singles, *pairs):
        is_telling = _FEWEST_RELEVANT <= len(query.relevant) <= _LARGEST_SHARE * query.judged.sum()
        if is_telling and query.judged.sum() > PRECISION_AT and np.ptp(groups[query.relevant]):
            found.setdefault(query.text, query)
    return list(found.values())


def _pairs(first: Column, head: Column) -> Iterator[Query]:
    known, both = first.known & head.known, first.has.astype(np.float32) @ head.has.T.astype(np.float32)
    sizes, nouns = (head.has & known).sum(axis=1), head.searchable()
    # "Women heels" is no new query if all heels are for women, and nobody types "casual casual shoes".
    new = [
        (one, noun)
        for one in first.searchable()
        for noun in nouns
        if 0 < both[one, noun] < sizes[noun]
        and set(_text(first.values[one]).split()).isdisjoint(_text(head.values[noun]).split())
    ]
    for one, noun in sorted(new, key=lambda pair: -both[pair])[:MOST_VALUES]:
        text, relevant = _text(first.values[one], head.values[noun]), np.flatnonzero(first.has[one] & head.has[noun])
        yield Query(text, f"{first.name} and {head.name}", relevant, known)


def _text(*values: str) -> str:
    return " ".join(as_captions(values)).lower()


def score_queries(queries: Sequence[Query], texts: np.ndarray, images: np.ndarray, groups: np.ndarray) -> Result:
    """Precision over all queries, each kind and each query. The bootstrap keeps the queries, and resamples images."""
    precisions, last = _precisions(queries, texts, images), [np.empty(0)] * 2

    def mean(members: np.ndarray) -> bootstrap.Statistic:
        def statistic(counts: np.ndarray) -> float:
            if counts is not last[0]:  # All kinds share the work of a draw.
                last[:] = counts, precisions(counts)
            return np.nansum(own := last[1][members]) / np.isfinite(own).sum()

        return statistic

    kinds = np.array([f"/{query.kind}" for query in queries])
    parts = {"": np.ones(len(queries), dtype=bool)}
    parts |= {kind: kinds == kind for kind in dict.fromkeys(kinds.tolist()) if (kinds != kind).any()}
    result = bootstrap.with_intervals({f"precision_at_10{part}": mean(own) for part, own in parts.items()}, groups)
    chances = np.array([len(query.relevant) / query.judged.sum() for query in queries])
    for part, own in parts.items():
        result |= {f"queries{part}": int(own.sum()), f"baseline_precision_at_10{part}": float(chances[own].mean())}
    for query, precision, chance in zip(queries, precisions(np.ones(len(images))), chances, strict=True):
        about = {"query_precision": precision.item(), "baseline_query_precision": chance.item()}
        result |= {f"{key}/{query.text}": value for key, value in (about | {"relevant": len(query.relevant)}).items()}
    return result | {"short_queries": sum(len(query.relevant) < PRECISION_AT for query in queries)}


def _precisions(queries: Sequence[Query], texts: np.ndarray, images: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Gives each query's precision from how often each image was drawn. It is NaN if none that fits was drawn."""
    # Ties go by chance, or a collapsed model would score well on a table that is sorted by class.
    shuffled = np.random.default_rng(0).permutation(len(images))
    # A short ranking is filled with an image past the last, which is never drawn.
    ranked, right = np.full((len(queries), _DEPTH), len(images)), np.zeros((len(queries), _DEPTH), dtype=bool)
    for query, text, found, fits in zip(queries, texts, ranked, right, strict=True):
        searched = shuffled[query.judged[shuffled]]
        best = searched[(-(images @ text)[searched]).argsort(kind="stable")[:_DEPTH]]
        found[: len(best)], fits[: len(best)] = best, np.isin(best, query.relevant)
    columns, ends = [query.relevant for query in queries], np.cumsum([0, *(len(query.relevant) for query in queries)])
    relevant = csr_array((np.ones(ends[-1]), np.concatenate(columns), ends), (len(queries), len(images)))

    def precisions(counts: np.ndarray) -> np.ndarray:
        cut = (relevant @ counts).clip(max=PRECISION_AT)
        taken = np.diff(np.minimum(np.append(counts, 0)[ranked].cumsum(axis=1), cut[:, None]), axis=1, prepend=0)
        return (taken * right).sum(axis=1) / taken.sum(axis=1)

    return precisions


def _recall_by_value(context: Context, columns: Sequence[Column], rows: list[int]) -> Result:
    """The recall of the captions of each value's images, which are searched for among all images."""
    gallery = context.gallery
    image_of, text_of = gallery.pairs.numpy().T
    found, groups = (gallery.ranks["text_to_image"] < RECALL_AT).numpy(), context.val_groups[gallery.rows]
    answers = gallery.pairs.unique(dim=0)[:, 1].bincount()[text_of]
    places = np.searchsorted(rows, gallery.rows)[image_of]
    result: Result = {}
    statistics = {}
    for column in columns:
        for value, has in zip(column.values, column.has, strict=True):
            if (own := np.flatnonzero(has[places])).size:
                part = f"/{_name(column)}={value}"
                result[f"recall_at_5{part}"], result[f"captions{part}"] = float(found[own].mean()), len(own)
                result[f"baseline_recall_at_5{part}"] = chance_recall(answers[own], len(gallery.rows), RECALL_AT)
                # The interval of two or three groups would look far more certain than it is.
                if len(np.unique(groups[image_of[own]])) >= _FEWEST_RELEVANT:
                    statistics[f"recall_at_5{part}"] = bootstrap.mean(found[own], image_of[own])
    return result | (bootstrap.intervals(statistics, groups) if statistics else {})


def _name(column: Column) -> str:
    """In a key, the first = ends it."""
    return column.name.replace("=", " ")
