"""vtssl needs no private name of torch or timm to train. These tests fail when one that it makes use of changes."""

import ast
import inspect
import re
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import vtssl
from vtssl.runtime.kernels import onednn
from vtssl.training import workers


def test_no_private_name_is_imported():
    names = []
    for path in Path(vtssl.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names += [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
    assert not [name for name in names if re.match(r"(torch|torchvision|timm)\b.*\._", name)]


def test_torch_has_the_names_that_end_workers():
    iterator = iter(DataLoader(range(2), num_workers=1))
    assert (iterator._worker_pids_set, len(iterator._workers)) == (True, 1)
    # Only a GPU has this thread.
    assert "self._pin_memory_thread.join()" in inspect.getsource(iterator._shutdown_workers)
    workers._end(iterator, at_once=True)
    assert (iterator._worker_pids_set, iterator._shutdown, iterator._workers[0].is_alive()) == (False, True, False)


def test_workers_deliver_without_those_names(monkeypatch):
    class Renamed(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    monkeypatch.setattr(workers, "DataLoader", Renamed)
    assert list(workers.in_workers("abc", range(3), 1, False, 60)) == ["a", "b", "c"]


def test_torch_has_the_names_for_onednn_and_the_default_kernel_does_without(monkeypatch):
    assert onednn._has_private_names() or not torch.backends.mkldnn.is_available()
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    monkeypatch.setattr(onednn, "_onednn_is_faster", onednn._onednn_is_faster.__wrapped__)
    assert not onednn.use_fastest_kernel(torch.nn.Linear(2, 2))
