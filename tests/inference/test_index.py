import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launching import run_forked

from vtssl.network.identity import index_name

KILLED = """
import os, signal, sys, vtssl
from vtssl.storage.features import FeatureStore
append = FeatureStore.append
FeatureStore.append = lambda *arguments: (append(*arguments), os.kill(os.getpid(), signal.SIGKILL))
vtssl.load(sys.argv[1]).search("a circle", sys.argv[2])
"""


def test_the_models_key_sees_one_bit_and_a_swap_in_a_large_matrix(model):
    model.head = head = torch.nn.Linear(300, 300)
    weights, seen = head.weight.data, [index_name(model)]
    assert index_name(model) == seen[0]
    for change in (
        lambda: weights.view(torch.int32)[150, 7].bitwise_xor_(1),
        lambda: weights[299, 299].neg_(),
        lambda: weights[:, 1].neg_(),
        lambda: weights[10:12].copy_(weights[10:12].flip(0)),
        lambda: weights.copy_(weights.T.clone()),
    ):
        change()
        seen.append(index_name(model))
    assert len(set(seen)) == len(seen)


@pytest.mark.slow
def test_a_killed_search_keeps_its_work(trained, model, scenes, encoded):
    assert run_forked("-c", KILLED, trained, scenes).returncode == -signal.SIGKILL
    assert len(model.search("a circle", scenes, top=1000)) == 96
    assert len(encoded) == 96 - 32


@pytest.mark.slow
def test_two_commands_at_once_agree_and_encode_each_image_once(trained, scenes, cache):
    arguments = ["-m", "vtssl", "search", trained, "--images", scenes, "--json", "a circle"]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: json.loads(run_forked(*arguments).stdout), range(2))
    assert first == second
    assert next(cache.rglob("embeddings.f32")).stat().st_size == 96 * 8 * 4
