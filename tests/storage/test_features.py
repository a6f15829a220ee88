import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vtssl.storage.features import FeatureStore


def keys(*numbers):
    return [number.to_bytes(16, "little") for number in numbers]


def add(store, *numbers, width=2):
    store.append(keys(*numbers), [np.full(width or number, number) for number in numbers])


def first_values(store, *numbers):
    return [None if z is None else z[0] for z in store.read(keys(*numbers))]


@pytest.mark.parametrize(("file", "cut", "kept"), [("rows", 5, 2), ("rows", 64, 1), ("embeddings.f32", 3, 2)])
def test_a_torn_row_is_dropped_and_later_rows_line_up(tmp_path, file, cut, kept):
    add(FeatureStore(tmp_path, ""), 0, 1, 2)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-cut])
    add(store := FeatureStore(tmp_path, ""), 7)
    assert first_values(store, 0, 1, 2, 7) == [0, 1 if kept == 2 else None, None, 7]


def test_writers_at_once_keep_keys_and_vectors_together(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: add(FeatureStore(tmp_path, ""), *range(n, n + 1000)), range(0, 9000, 1000)))
    assert first_values(FeatureStore(tmp_path, ""), *range(9000)) == list(range(9000))


def test_vectors_may_differ_in_length_and_a_reader_sees_later_ones(tmp_path):
    add(writer := FeatureStore(tmp_path, ""), 3, 1, width=None)
    reader = pickle.loads(pickle.dumps(writer))
    assert first_values(reader, 1, 5) == [1, None]
    add(writer, 5, width=None)
    assert [z.tolist() for z in reader.read(keys(1, 3, 5))] == [[1], [3] * 3, [5] * 5]


def test_a_damaged_vector_is_missing_until_it_is_stored_again(tmp_path):
    add(store := FeatureStore(tmp_path, ""), 1, 2, 3)
    file = tmp_path / "embeddings.f32"
    file.write_bytes(file.read_bytes().replace(np.float32(2).tobytes(), np.float32(7).tobytes(), 1))
    assert first_values(store, 1, 2, 3) == [1, None, 3]
    add(store, 2)
    assert first_values(store, 1, 2, 3) == [1, 2, 3]


@pytest.mark.parametrize("again", [(3,), (3, 4), (3, 4, 5)])
def test_a_store_that_is_deleted_while_in_use_gives_no_other_keys_vector(again, tmp_path):
    add(store := FeatureStore(tmp_path / "store", ""), 1, 2)
    assert first_values(store, 1, 2) == [1, 2]
    shutil.rmtree(store.folder)
    add(store, *again)
    assert first_values(store, 1, 2) == [None, None]


def test_a_full_store_stops_growing_and_gives_what_it_has(tmp_path, caplog):
    store = FeatureStore(tmp_path, "Raise the limit.", most_bytes=30)
    for _ in range(2):
        add(store, *range(300))
    assert first_values(store, 0, 1, 2, 3) == [0, 1, 2, None]
    assert (caplog.text.count("Raise the limit."), (tmp_path / "embeddings.f32").stat().st_size) == (1, 24)


@given(st.lists(st.tuples(st.lists(st.integers(0, 12)), st.sets(st.integers(0, 12), min_size=1)), max_size=4))
def test_dropping_keeps_the_rest_in_no_more_space_than_they_need(tmp_path_factory, rounds):
    folder, held = tmp_path_factory.mktemp("store"), set()
    reader = FeatureStore(folder, "")
    for added, dropped in rounds:
        add(writer := FeatureStore(folder, ""), 99, *added)
        assert first_values(reader, *added) == added
        writer.drop(set(keys(*dropped)))
        held = {99, *held, *added} - dropped
        assert first_values(FeatureStore(folder, ""), *range(13)) == [n if n in held else None for n in range(13)]
        assert first_values(reader, *held) == [*held]
        assert (folder / "embeddings.f32").stat().st_size == 8 * len(held)


def test_a_kill_while_dropping_loses_nothing_else(tmp_path, monkeypatch):
    add(store := FeatureStore(tmp_path, ""), *range(6))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("vtssl.storage.features.atomic", mock.Mock(side_effect=KeyboardInterrupt))
        store.drop(keys(0, 1))
    assert first_values(FeatureStore(tmp_path, ""), *range(6)) == [None, None, 2, 3, 4, 5]
    FeatureStore(tmp_path, "").drop(keys(0, 1))
    assert first_values(FeatureStore(tmp_path, ""), *range(6)) == [None, None, 2, 3, 4, 5]
    assert (tmp_path / "embeddings.f32").stat().st_size == 8 * 4
