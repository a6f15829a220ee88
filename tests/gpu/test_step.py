"""A step on a GPU."""

import os
from contextlib import nullcontext

import pytest
import torch
from accelerators import DEVICE, IS_CUDA, counting_waits, needs_cuda, needs_float64, two_gpus
from crashing import TEN, crash
from launching import PRETRAIN, run_ranks
from sharding import check_sharded_run
from stepping import (
    EXACT,
    OBJECTIVES,
    SPLITS,
    TEXT_TASKS,
    gradients,
    plain_gradients,
    poison,
    prepared,
    prepared_task,
    state,
)
from support import ROOT, column, settings_file, tiny, weights
from torch.distributed.utils import _to_kwargs

import vtssl
from vtssl.runtime.distributed import Processes
from vtssl.training import parallel

pytestmark = pytest.mark.gpu
ON_GPUS = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")}


@pytest.fixture(params=["fp16", "bf16"])
def half(request):
    if not IS_CUDA or (request.param == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False)):
        pytest.skip(f"this GPU has no {request.param}")
    return request.param


def direction(changes, precision):
    step, batch = prepared(changes, torch.float32, precision, "cuda")
    step.scaler = torch.amp.GradScaler(init_scale=16, enabled=precision == "fp16")
    loss = step.backward(batch, 0)["loss"].item()
    return loss, torch.nn.functional.normalize(torch.cat([g.flatten() for g in gradients(step).values()]), dim=0)


@needs_float64
@pytest.mark.parametrize("split", SPLITS)
def test_the_gradient_is_the_cpus(split):
    step, batch = prepared(EXACT | SPLITS[split], device=DEVICE)
    step.backward(batch, 0)
    torch.testing.assert_close(gradients(step), plain_gradients(split), rtol=0, atol=1e-9)


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_half_precision_stays_near_fp32_with_and_without_caching(half, micro_batch_size):
    loss, gradient = direction(EXACT | {"train.micro_batch_size": micro_batch_size}, half)
    expected_loss, expected = direction(EXACT, "fp32")
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert gradient @ expected > 0.98


def test_both_passes_over_a_chunk_draw_the_same_dropout(half):
    step, batch = prepared({"text.dropout": 0.5, "train.micro_batch_size": 6}, torch.float32, half, "cuda")
    seen = []
    step.module.model.text_tower.register_forward_hook(lambda module, inputs, output: seen.append(output.detach()))
    step.backward(batch, 0)
    torch.testing.assert_close(seen[0], seen[2], rtol=0.02, atol=0.02)


def test_an_overflow_changes_nothing(half):
    step, batch = prepared({}, torch.float32, half, "cuda")
    assert any(step(batch, number, 0.01, []).applied for number in range(20))
    before = state(step)
    poison(step)
    assert not step(batch, 20, 0.01, []).applied
    torch.testing.assert_close(state(step), before, rtol=0, atol=0)


def test_a_resumed_run_follows_the_unbroken_one(scenes, tmp_path, half, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    settings = TEN | {"train.precision": half, "train.steps": 16}
    crash(tiny(scenes, tmp_path / "run", settings), at=13)
    resumed, unbroken = (vtssl.pretrain(tiny(scenes, tmp_path / name, settings)) for name in ("run", "unbroken"))
    assert column(resumed, "loss") == pytest.approx(column(unbroken, "loss"), abs=0.02)


def waits_of_a_step(step, batch):
    # As the pipeline leaves it: tokens and targets stay on the host.
    batch = batch._make({k: v.cpu() for k, v in part.items()} if isinstance(part, dict) else part for part in batch)
    step(batch, 0, 0.01, [])
    with counting_waits() as waits:
        step(batch, 1, 0.01, [0])
    return waits


@pytest.mark.parametrize("micro_batch_size", [None, 4])
@pytest.mark.parametrize("name", ["captions", *OBJECTIVES])
def test_a_step_waits_for_the_gpu_once(name, micro_batch_size):
    changes = OBJECTIVES.get(name, {}) | {"train.micro_batch_size": micro_batch_size}
    assert len(waits := waits_of_a_step(*prepared(changes, torch.float32, device=DEVICE))) == 1, waits


class InputsAsInDdp(torch.nn.Module):
    """DDP's handling of inputs, without its exchange of gradients, for which one GPU is too few."""

    def __init__(self, module, device_ids=None, **_):
        super().__init__()
        self.module, self.device_ids = module, device_ids

    def forward(self, *inputs):
        if self.device_ids:
            (inputs,), _ = _to_kwargs(inputs, {}, torch.device(DEVICE.type, self.device_ids[0]), False)
        return self.module(*inputs)


@pytest.mark.parametrize("pairs", ["caption", *TEXT_TASKS])
def test_a_step_waits_once_under_ddp_too(pairs, monkeypatch):
    def waits(wrap):
        if pairs == "caption":
            return waits_of_a_step(*prepared({}, torch.float32, device=DEVICE, wrap=wrap))
        return waits_of_a_step(*prepared_task(pairs, device=DEVICE, wrap=wrap, dtype=torch.float32))

    def among_two(module, _):
        return parallel.Parallel(module, Processes(0, 2))

    monkeypatch.setattr(parallel, "DistributedDataParallel", InputsAsInDdp)
    assert len(found := waits(among_two)) == 1, found
    monkeypatch.setattr(parallel, "DistributedDataParallel", lambda module, **_: InputsAsInDdp(module, [0]))
    assert len(waits(among_two)) > 1


def test_tensors_of_two_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@needs_cuda
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.1)])
def test_a_sharded_run_resumes_and_equals_a_plain_one(precision, tolerance, scenes, tmp_path):
    """On one GPU this still runs FSDP's streams, and writes and reads a checkpoint's parts."""
    check_sharded_run(
        min(2, torch.cuda.device_count()), scenes, tmp_path, {"train.precision": precision}, ON_GPUS, tolerance
    )


@two_gpus
@pytest.mark.parametrize("kind", ["whole", "sharded"])
def test_two_gpus_give_the_whole_batchs_gradient(kind, tmp_path):
    run_ranks(2, ROOT / "tests/helpers/stepping.py", tmp_path, kind, env=ON_GPUS)
    for split in SPLITS:
        torch.testing.assert_close(torch.load(tmp_path / "1.pt")[split], plain_gradients(split), rtol=0, atol=1e-9)


@two_gpus
@pytest.mark.parametrize("synchronised", [True, False])
def test_batch_norm_on_two_gpus_sees_the_whole_batch_or_its_own_half(scenes, tmp_path, synchronised):
    settings = {"train.steps": 1, "train.lr": 0, "train.sync_batch_norm": synchronised}
    run_ranks(
        2,
        PRETRAIN,
        "--config",
        settings_file(tiny(scenes, tmp_path / "two", settings), tmp_path / "t.yaml"),
        env=ON_GPUS,
    )
    alone = vtssl.pretrain(tiny(scenes, tmp_path / "one", settings))
    with nullcontext() if synchronised else pytest.raises(AssertionError):
        torch.testing.assert_close(weights(tmp_path / "two"), weights(alone), rtol=0.01, atol=1e-3)


@needs_float64
@pytest.mark.parametrize("pairs", TEXT_TASKS)
def test_a_task_has_the_gradient_that_it_has_on_the_cpu(pairs):
    steps = [prepared_task(pairs, {"train.micro_batch_size": 3}, device) for device in ("cpu", DEVICE)]
    for step, batch in steps:
        step.backward(batch, 0)
    torch.testing.assert_close(*(gradients(step) for step, _ in steps), rtol=0, atol=1e-9)
