"""Which columns and queries are chosen, and their precision."""

import numpy as np
import pytest

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Records, Row
from vtssl.evaluation.attributes import attribute_queries, score_queries
from vtssl.evaluation.columns import MOST_COLUMNS, MOST_VALUES, describing_columns

COLOURS, TYPES = ["Red", "Navy Blue", "Black"], ["Heels", "Shorts", "Flip_Flops", "Tops"]


def columns_of(rows, labels=lambda row: (), groups=None):
    entries = (
        Row("", Record(StoredImage(f"{n}.png", "", 0, 0), [row.get("text", f"picture {n}")], labels(row)), (), row)
        for n, row in enumerate(rows)
    )
    groups = np.arange(len(rows)) if groups is None else groups
    return describing_columns(Records("table", entries), range(len(rows)), groups), groups


def shop(count=120):
    return [{"articleType": TYPES[n % 4], "baseColour": COLOURS[n % 3]} for n in range(count)]


def test_only_columns_of_few_short_repeated_values_are_chosen():
    rows = [
        row
        | {"Variant SKU": f"A{n % 5}", "model": f"model{n // 4}", "amount": f"${n % 3}.99", "code": f"x{n}"}
        | {"page": f"https://shop.test/{n % 3}", "about": f"a long text about the product, number {n % 3}"}
        | {"shop": "ours", "text": f"thing {n % 7}", "added": f"2024-01-0{n % 3 + 1}", "tags": [f"t{n % 5}", "sale"]}
        | ({"rare": "ab"[n % 2]} if n < 20 else {})
        for n, row in enumerate(shop())
    ]
    columns, _ = columns_of(rows, lambda row: [row["articleType"].upper()], np.arange(120) // 4)
    assert {column.name for column in columns} == {"articleType", "baseColour", "tags"}
    numbered, _ = columns_of([{"n": str(n % 3)} for n in range(30)], lambda row: [row["n"]])
    assert [(column.name, column.searchable()) for column in numbered] == [("label", [])]


def test_queries_are_in_a_natural_order_and_say_something_new():
    rows = [
        row
        | {"gender": "Women" if n % 4 == 0 or n < 60 else "Boys", "category": ["Footwear", "Apparel"][n % 2]}
        | {"on sale": ["true", "false"][n // 7 % 2], "author": ["Ann", "Bo"][n // 5 % 2]}
        for n, row in enumerate(shop())
    ]
    queries = {query.text: query for query in attribute_queries(*columns_of(rows))}
    assert {"red", "heels", "apparel", "red heels", "navy blue flip flops", "boys shorts"} <= queries.keys()
    assert not {"women heels", "footwear heels", "boys red", "true", "ann"} & queries.keys()
    assert queries["red heels"].relevant.tolist() == list(range(0, 120, 12))


def test_a_wide_table_with_many_values_is_bounded():
    rng = np.random.default_rng(0)
    rows = [
        {f"part {c}": f"word{c}x{value}" for c, value in enumerate(row)} for row in rng.integers(70, size=(700, 20))
    ]
    columns, _ = columns_of(rows)
    assert [(len(column.values), column.distinct) for column in columns] == [(MOST_VALUES, 70)] * MOST_COLUMNS


def test_precision_is_that_of_a_plain_sort_in_the_data_and_in_a_resample():
    rows = shop(84)
    for row in rows[:12]:
        del row["baseColour"]
    columns, groups = columns_of(rows, groups=np.arange(84) // 2)
    queries, rng = attribute_queries(columns, groups), np.random.default_rng(1)
    texts, images = rng.normal(size=(len(queries), 4)), rng.normal(size=(84, 4))
    result = score_queries(queries, texts, images, groups)

    def plainly(drawn):
        for query, text in zip(queries, texts, strict=True):
            asked = [name for name in ("baseColour", "articleType") if name in query.kind]
            searched = sorted((n for n in drawn if set(asked) <= rows[n].keys()), key=lambda n: -images[n] @ text)
            fits = [" ".join(rows[n][name] for name in asked).replace("_", " ").lower() == query.text for n in searched]
            if any(fits):
                yield np.mean(fits[: min(10, sum(fits))]), np.mean(fits)

    precisions, chances = zip(*plainly(range(84)), strict=True)
    assert [result[f"query_precision/{query.text}"] for query in queries] == pytest.approx(precisions)
    assert (result["precision_at_10"], result["baseline_precision_at_10"]) == pytest.approx(
        (np.mean(precisions), np.mean(chances))
    )
    assert (result["queries"], result["short_queries"], result["queries/baseColour and articleType"]) == (19, 12, 12)
    first = [2 * group + member for group in np.random.default_rng(0).integers(42, size=42) for member in (0, 1)]
    assert result["precision_at_10_resamples"][0] == pytest.approx(np.mean([own for own, _ in plainly(first)]))


def test_a_perfect_model_scores_1_and_a_collapsed_one_chance():
    columns, groups = columns_of(sorted(shop(72), key=lambda row: tuple(row.values())))
    queries = attribute_queries(columns, groups)
    texts = np.array([np.isin(np.arange(72), query.relevant) for query in queries], dtype=float)
    assert score_queries(queries, texts, np.eye(72), groups)["precision_at_10"] == 1
    collapsed = score_queries(queries, texts, np.ones((72, 72)), groups)
    assert collapsed["precision_at_10"] == pytest.approx(collapsed["baseline_precision_at_10"], abs=0.05)
