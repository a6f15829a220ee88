import os

import pytest
import torch
from launching import PRETRAIN, run_ranks
from support import settings_file, tiny

import vtssl
from vtssl.runtime.devices import choose_device
from vtssl.runtime.distributed import ALONE, Processes
from vtssl.settings.layers import Layers
from vtssl.settings.plan import DataFacts, make_plan
from vtssl.tasks.augmentation.views import _sampled
from vtssl.threads import cores_per_process
from vtssl.training import guards

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="is about machines whose GPU cannot be used")


@pytest.fixture(autouse=True)
def auto_may_choose(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 470.82'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_every_command_refuses_a_device_that_is_absent(own_run, scenes, command, tmp_path, device):
    images = ["--images", scenes / "val2017"]
    for arguments in (
        ["pretrain", "--config", settings_file(tiny(scenes, "new"), tmp_path / "tiny.yaml")],
        ["demo"],
        *([name, own_run] for name in ("linear-eval", "evaluate", "information")),
        ["compare", own_run, own_run / "untrained"],
        ["search", own_run, *images, "a star"],
        ["classify", own_run, *images],
        ["caption", own_run, *images],
        ["embed", own_run, *images, "--out", "z.npz"],
        ["sweep", "scenes", "--data.root", scenes, "--out", "swept"],
    ):
        done = command(*arguments, "--device", device)
        assert (done.code, f"device is {device}, but" in done.err) == (2, True), (arguments, done.err)
    assert not {"new", "runs", "swept", "z.npz"} & {path.name for path in tmp_path.iterdir()}


def test_a_run_from_a_gpu_is_evaluated_on_a_machine_without_one(own_run):
    stored = own_run / "config.yaml"
    assert "device: auto" in stored.read_text()
    stored.write_text(stored.read_text().replace("device: auto", "device: cuda"))
    assert vtssl.linear_eval(own_run)["images"] == 24
    assert (own_run / "eval/probe.safetensors").exists()


@pytest.mark.parametrize(("build", "cause"), [("13.0", "driver 470.82"), (None, "built without CUDA")])
def test_a_gpu_that_cannot_be_used_is_named_with_the_remedy(old_driver, caplog, monkeypatch, build, cause):
    monkeypatch.setattr(torch.version, "cuda", build)
    assert (choose_device("cpu").type, caplog.text) == ("cpu", "")
    assert choose_device("auto").type == "cpu"
    assert all(words in caplog.text for words in ("runs on the CPU", "Tesla T4", cause, "pytorch.org"))
    with pytest.raises(vtssl.Error, match=cause):
        choose_device("cuda")


def test_a_broken_driver_is_named(old_driver, tmp_path, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Driver/library version mismatch'; exit 18\n")
    assert choose_device("auto").type == "cpu"
    assert all(words in caplog.text for words in ("runs on the CPU", "version mismatch", "reboot"))


def test_a_gpu_that_the_user_has_hidden_is_not_mentioned(old_driver, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert (choose_device("auto").type, caplog.text) == ("cpu", "")


def test_a_gpu_that_fails_at_its_first_kernel_is_an_error(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(vtssl.Error, match=r"no kernel image.*--device cpu"):
        choose_device("cuda")


def test_auto_takes_apples_gpu_for_inference_alone(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    assert choose_device("auto", training=True).type == "cpu"
    with pytest.raises(vtssl.Error, match="device is mps"):  # Since this machine has none after all.
        choose_device("auto")


def test_apples_gpu_refuses_micro_batches_with_dropout():
    changes = {"train.micro_batch_size": 4, "text.dropout": 0.1}
    with pytest.raises(vtssl.Error, match=r"text\.dropout 0"):
        guards.check_device(tiny(None, "unused", changes), torch.device("mps"), ALONE)
    guards.check_device(tiny(None, "unused", changes | {"text.dropout": 0}), torch.device("mps"), ALONE)


def test_views_on_apples_gpu_repeat_the_border_too():
    class OnMps(torch.Tensor):
        is_mps = True

    x, grid = torch.rand(2, 3, 9, 9), 4 * torch.rand(2, 5, 5, 2) - 2
    torch.testing.assert_close(_sampled(x.as_subclass(OnMps), grid).as_subclass(torch.Tensor), _sampled(x, grid))


@pytest.mark.parametrize(
    ("device", "batch_size", "warns"), [("cuda", 128, True), ("cuda", 256, False), ("cpu", 8, False)]
)
def test_a_share_that_is_too_small_for_a_gpu_gets_a_warning(caplog, device, batch_size, warns):
    guards.check_device(tiny(None, "unused", {"train.batch_size": batch_size}), torch.device(device), Processes(0, 8))
    assert ("train.batch_size to 256" in caplog.text) == warns


def test_too_few_steps_get_a_warning_unless_they_were_asked_for(scenes, tmp_path, caplog):
    vtssl.pretrain(tiny(scenes, tmp_path / "steps"))
    guards.check_length(make_plan(Layers.of(vtssl.Config.load("coco")), DataFacts(118_287)), ALONE)
    assert "too few" not in caplog.text
    vtssl.pretrain(tiny(scenes, tmp_path / "epochs", {"train.steps": None, "train.epochs": 1}))
    large = Layers.of(vtssl.Config.load("coco", {"train.batch_size": 4096}))
    guards.check_length(make_plan(large, DataFacts(118_287)), ALONE)
    assert all(words in caplog.text for words in ("only 5 steps", "only 289 steps", "train.epochs to 35"))


def test_the_cores_follow_a_containers_cpu_quota(monkeypatch, tmp_path):
    (quota := tmp_path / "cpu.max").write_text("100000 100000\n")
    exists, opened, moved = os.path.exists, open, {"/sys/fs/cgroup/cpu.max": quota}
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os.path, "exists", lambda path: exists(moved.get(path, path)))
    monkeypatch.setattr("builtins.open", lambda path, *rest, **more: opened(moved.get(path, path), *rest, **more))
    assert cores_per_process() == 1
    quota.write_text("800000 100000\n")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert cores_per_process() == 4


@pytest.mark.slow
def test_two_processes_end_without_a_warning_from_torch(scenes, tmp_path):
    config = settings_file(tiny(scenes, tmp_path / "run"), tmp_path / "tiny.yaml")
    assert "Warning" not in "".join(run_ranks(2, PRETRAIN, "--config", config, "--device", "cpu"))
