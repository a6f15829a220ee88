import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import python

from vtssl.inference.index import Index
from vtssl.inference.keys import KEY, model_key

KILLED = """
import os, signal, sys, vtssl
from vtssl.inference.index import Index
append = Index.append
Index.append = lambda *arguments: (append(*arguments), os.kill(os.getpid(), signal.SIGKILL))
vtssl.load(sys.argv[1]).search("a circle", sys.argv[2])
"""


def keys(*numbers):
    return np.array([str(number).encode() for number in numbers], KEY)


@pytest.mark.parametrize(("file", "cut", "kept"), [("keys", 5, 2), ("keys", 32, 1), ("embeddings.f32", 3, 2)])
def test_a_torn_row_is_dropped_and_later_rows_line_up(tmp_path, file, cut, kept):
    index = Index(tmp_path, 2)
    index.append(keys(0, 1, 2), np.array([[0, 0], [1, 0], [2, 0]]))
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-cut])
    index.append(keys(7), np.array([[7, 0]]))
    assert index.rows(keys(2, 7, 0)).tolist() == [-1, kept, 0]
    assert index.scores(index.rows(keys(7, 0)), np.array([1, 0])).tolist() == [7, 0]


def test_writers_at_once_keep_keys_and_embeddings_together(tmp_path):
    def write(start):
        numbers = range(start, start + 1000)
        Index(tmp_path, 1).append(keys(*numbers), np.array(numbers)[:, None])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 9000, 1000)))
    index = Index(tmp_path, 1)
    assert index.scores(index.rows(keys(*range(9000))), np.ones(1)).tolist() == list(range(9000))


def test_the_models_key_sees_one_bit_and_a_swap_in_a_large_matrix(model):
    head = torch.nn.Linear(300, 300)
    weights, seen = head.weight.data, [model_key(model.image_tower, head)]
    assert model_key(model.image_tower, head) == seen[0]
    for change in (
        lambda: weights.view(torch.int32)[150, 7].bitwise_xor_(1),
        lambda: weights[299, 299].neg_(),
        lambda: weights[:, 1].neg_(),
        lambda: weights[10:12].copy_(weights[10:12].flip(0)),
        lambda: weights.copy_(weights.T.clone()),
    ):
        change()
        seen.append(model_key(model.image_tower, head))
    assert len(set(seen)) == len(seen)


@pytest.mark.slow
def test_a_killed_search_keeps_its_work(trained, model, scenes, encoded):
    assert python("-c", KILLED, trained, scenes).returncode == -signal.SIGKILL
    assert len(model.search("a circle", scenes, top=1000)) == 96
    assert len(encoded) == 96 - 32


@pytest.mark.slow
def test_two_commands_at_once_agree_and_encode_each_image_once(trained, scenes, cache):
    arguments = ["-m", "vtssl", "search", trained, "--images", scenes, "--json", "a circle"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: json.loads(python(*arguments).stdout), range(2))
    assert first == second
    assert next(cache.rglob("keys")).stat().st_size == 96 * KEY.itemsize
