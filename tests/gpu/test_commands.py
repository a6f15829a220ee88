"""Every task and every command on a GPU, through the loader's workers, against the CPU's results."""

import json

import numpy as np
import pytest
import torch
import yaml
from accelerators import DEVICE
from adapting import adapting
from crashing import TEN, crash
from stepping import DECODER
from support import TINY, column, one_tower, tiny, tiny_views

import vtssl
import vtssl.workflows.sweep
from vtssl.data.scenes import draw_scenes
from vtssl.network.model import Model
from vtssl.network.starting import starting_model
from vtssl.workflows.demo import demo

pytestmark = pytest.mark.gpu

# Apple's GPU trains only when it is named.
ON_GPU = {"device": "mps" if DEVICE and DEVICE.type == "mps" else "auto"}
STILL = {"augment.min_crop": 1, "augment.flip": False}
CAPTIONS = {
    "plain": {"data.workers": 2},
    "the best precision": {"train.precision": "auto"},
    "micro-batches": {"train.micro_batch_size": 6, "data.captions_per_image": 2, "objective.bound": "sigmoid"},
    "frozen": STILL | {"image.frozen": True, "text.frozen": True, "head.start": "fitted", "train.keep": "best"},
    "decoder": DECODER | {"decoder.input": "grid", "text.max_length": 12},
    "views": {"data.pairs": "two_views", "objective.negatives": "both_views", "objective.forward": 0.01}
    | {"augment.color_jitter": 0.4, "views.blur_share": 0.5, "views.hue": 0.1, "train.optimizer": "lars"},
}


@pytest.fixture(autouse=True)
def devices_used(monkeypatch):
    """Where each tower that encoded something was."""
    used, tower = set(), Model.inferring
    monkeypatch.setattr(Model, "inferring", lambda model, *given: used.add(model.device.type) or tower(model, *given))
    return used


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr("vtssl.evaluation.few_labels.DRAWS", 1)


def trains_and_evaluates(make, tmp_path, devices_used, caplog):
    caplog.set_level("INFO", "vtssl")
    run = vtssl.pretrain(make(tmp_path / "gpu", ON_GPU))
    assert f"on 1 x {DEVICE.type}" in caplog.text
    results = vtssl.evaluate(run)
    assert results
    assert devices_used == {DEVICE.type}
    on_cpu = vtssl.pretrain(make(tmp_path / "cpu", {"device": "cpu"}))
    assert column(run, "loss")[0] == pytest.approx(column(on_cpu, "loss")[0], rel=0.02)


@pytest.mark.parametrize("name", CAPTIONS)
def test_two_towers(name, scenes, tmp_path, devices_used, caplog):
    trains_and_evaluates(lambda out, own: tiny(scenes, out, CAPTIONS[name] | own), tmp_path, devices_used, caplog)


@pytest.mark.parametrize("pairs", ["same_class", "same_drawing"])
def test_drawings(pairs, drawings, tmp_path, devices_used, caplog):
    changes = {"data.pairs": pairs, "objective.bound": "js"}
    trains_and_evaluates(lambda out, own: tiny_views(drawings, out, changes | own), tmp_path, devices_used, caplog)


@pytest.mark.parametrize(
    ("preset", "pairs"),
    [
        ("rotation", "rotation"),
        ("finetune", "image_label"),
        ("finetune-text", "text_label"),
        ("mlm", "masked_tokens"),
        ("mlm", "next_sentence"),
        ("mlm", "sentence_order"),
        ("causal-lm", "next_token"),
    ],
)
def test_one_tower(preset, pairs, scenes, corpus, labelled_texts, tmp_path, devices_used, caplog):
    source = {"rotation": None, "finetune": None, "finetune-text": labelled_texts}.get(preset, corpus)
    changes = {"data.pairs": pairs} | ({} if source else {"data.root": scenes})
    if preset == "mlm":
        changes |= {"probe.words": "dog,cat", "probe.direction": "barks - purrs"}
    trains_and_evaluates(lambda out, own: one_tower(preset, source, out, changes | own), tmp_path, devices_used, caplog)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_last_blocks_of_a_published_model(kind, aligned, scenes, tmp_path, devices_used, caplog):
    changes = {"init": aligned(kind), "data.root": scenes, "train.steps": 3, "train.precision": "fp32"}
    changes |= {"image.trainable_blocks": 1, "text.lora_rank": 2, "image.patch_dropout": 0}

    def make(out, own):
        return vtssl.Config.load("adapt", changes | own | {"out": out})

    trains_and_evaluates(make, tmp_path, devices_used, caplog)


def test_pretrained_towers_get_no_kernels_from_the_hub(towers, tmp_path, devices_used, caplog):
    def make(out, own):
        return adapting(towers, out, {"train.steps": 3} | own)

    trains_and_evaluates(make, tmp_path, devices_used, caplog)
    model = starting_model(make(tmp_path, {}).resolved())
    assert not any(getattr(module, "use_kernels", False) for module in model.modules())


def test_a_student_learns_from_its_teacher(trained, scenes, tmp_path, devices_used, caplog):
    changes = {"teacher": str(trained), "objective.distillation": 1, "head.start": "fitted", "head.shared": False}
    trains_and_evaluates(lambda out, own: tiny(scenes, out, changes | own), tmp_path, devices_used, caplog)


def test_a_run_resumes_on_the_gpu_and_then_on_the_cpu(scenes, tmp_path):
    settings = TEN | {"text.dropout": 0.0}
    crash(tiny(scenes, tmp_path / "run", settings | ON_GPU), at=4)
    crash(tiny(scenes, tmp_path / "run", settings | ON_GPU), at=8)
    runs = [vtssl.pretrain(tiny(scenes, tmp_path / name, settings | {"device": "cpu"})) for name in ("run", "whole")]
    assert column(runs[0], "loss") == pytest.approx(column(runs[1], "loss"), abs=0.02)


def test_the_commands_that_use_a_model_agree_with_the_cpu(own_run, scenes, command, devices_used, tmp_path):
    (tmp_path / "texts.txt").write_text("a red circle\na star\n")
    images, found = scenes / "val2017", {}
    for device in ("auto", "cpu"):
        devices_used.clear()
        done = [
            command(*arguments, "--device", device)
            for arguments in (
                ["linear-eval", own_run, "--probe.penalty", 0.1],
                ["search", own_run, "--images", images, "--json", "a red circle"],
                ["classify", own_run, "--images", images, "--json"],
                ["classify", own_run, "--images", images, "--json", "--classes", "circle,star"],
                ["embed", own_run, "--images", images, "--out", f"images-{device}.npz"],
                ["embed", own_run, "--texts", "texts.txt", "--projected", "--out", f"texts-{device}.npz"],
                ["evaluate", own_run],
                ["compare", own_run, own_run / "untrained", "--probe.penalty", 0.1],
            )
        ]
        assert [one.code for one in done] == [0] * len(done), [one.err for one in done]
        assert devices_used == {DEVICE.type if device == "auto" else "cpu"}
        scores = [row["score"] for one in done[1:4] for row in json.loads(one.out)]
        features = [np.load(f"{kind}-{device}.npz")["features"].ravel() for kind in ("images", "texts")]
        found[device] = np.concatenate([scores, *features])
    np.testing.assert_allclose(found["auto"], found["cpu"], atol=0.01)


def test_captions_are_those_of_the_cpu(scenes, tmp_path, command, devices_used):
    run = vtssl.pretrain(tiny(scenes, tmp_path, DECODER | {"text.max_length": 12, "device": "cpu"}))
    devices_used.clear()
    on_gpu = command("caption", run, "--images", scenes / "val2017")
    assert (on_gpu.code, devices_used) == (0, {DEVICE.type})
    assert on_gpu.out == command("caption", run, "--images", scenes / "val2017", "--device", "cpu").out


def test_information_is_estimated(tmp_path, command, devices_used):
    draw_scenes(tmp_path / "scenes", train=16, val=100)
    run = vtssl.pretrain(tiny(tmp_path / "scenes", tmp_path / "run", ON_GPU | {"train.steps": 0}))
    assert command("information", run).code == 0
    assert devices_used == {DEVICE.type}


def test_the_demo(tmp_path, devices_used):
    assert demo(tiny(None, tmp_path, ON_GPU), train=32, val=16).keys() == {"untrained", "trained"}
    assert devices_used == {DEVICE.type}


def test_a_sweep(scenes, tmp_path, command, devices_used, monkeypatch):
    # In this process, since another would not have the simulated device.
    monkeypatch.setattr("vtssl.workflows.sweep._in_own_process", vtssl.workflows.sweep._run)
    sweep = {
        "settings": TINY | {"preset": "demo", "data.root": str(scenes)} | ON_GPU,
        "measure": ["shifts.top1_blur"],
    }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    assert command("sweep", "sweep.yaml", "--out", "out").code == 0
    assert devices_used == {DEVICE.type}


def test_a_model_that_is_loaded_on_the_gpu_gives_features_on_the_cpu(trained, scenes):
    image, model = next((scenes / "val2017").iterdir()), vtssl.load(trained, "auto")
    assert (model.device.type, vtssl.load(trained).device.type) == (DEVICE.type, "cpu")
    torch.testing.assert_close(model.encode_images(image), vtssl.load(trained).encode_images(image), atol=1e-3, rtol=0)
