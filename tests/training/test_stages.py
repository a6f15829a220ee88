"""The stages of `adapt`, and `train.minutes` on a clock that only the work moves."""

import logging
import re
import shutil
import signal
from types import SimpleNamespace

import colours
import pytest
import torch
from colours import adapt, flags
from crashing import crash
from launching import PRETRAIN, run_forked, run_ranks
from support import assert_same_weights, column, tiny, weights

import vtssl
from vtssl.network.cached import CachedTower
from vtssl.network.towers.image import ImageTower
from vtssl.settings.costs import Prices
from vtssl.storage.runs import Run
from vtssl.training import stages
from vtssl.training.step import Step

pytestmark = pytest.mark.slow

PRICES = Prices(0.2, 0.02, 0.01, 0.1, 0.02, 0, blocks=4, smaller_size=20)


@pytest.fixture(scope="module")
def free(deep_siglip, tmp_path_factory):
    """They leave the length of training to vtssl."""
    return colours.settings(deep_siglip, tmp_path_factory.mktemp("colours")) | {"train.checkpoint_every": 5}


@pytest.fixture(scope="module")
def settings(free):
    return free | {"train.epochs": 5}


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return vtssl.pretrain(adapt(settings, tmp_path_factory.mktemp("unbroken")))


@pytest.fixture
def clock(monkeypatch):
    """Encoding and steps take the time of PRICES, times `slowness`."""
    clock = SimpleNamespace(now=0.0, slowness=1.0)
    vectors, call = CachedTower._vectors, Step.__call__

    def encoding(tower, entries):
        if not tower._beneath:
            size = tower._network.image_tower.resize.size
            price = PRICES.image * (size / 28) ** 2 if tower._side == "image" else PRICES.text
            clock.now += clock.slowness * price * len(entries)
        return vectors(tower, entries)

    def stepping(step, batch, *rest):
        is_heads = step.module.model.text_tower.frozen
        clock.now += clock.slowness * (PRICES.step + PRICES.row * len(batch.keys)) * (0.4 if is_heads else 1)
        return call(step, batch, *rest)

    for module in ("workflows.pretrain", "training.budget", "training.progress", "training.stages"):
        monkeypatch.setattr(f"vtssl.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("vtssl.workflows.pretrain.median", lambda sides: 20)  # As if the images were small.
    monkeypatch.setattr(CachedTower, "_vectors", encoding)
    monkeypatch.setattr(Step, "__call__", stepping)
    monkeypatch.setattr("vtssl.training.prices._measured", lambda job, config: PRICES)
    return clock


def outline(run):
    stored = Run(run).read_launch().stages
    return [(own["name"], own.get("settings", {}).get("image.trainable_blocks")) for own in stored]


def test_the_stages_go_from_cheap_to_dear_and_end_far_above_the_start(unbroken, deep_siglip):
    assert outline(unbroken) == [("fit_text_head", 0), ("train", 0), ("train", None)]
    assert column(unbroken, "step") == list(range(1, 65))
    kept, found = Run(unbroken).read_kept(), vtssl.evaluate(unbroken, report=False)["retrieval"]
    assert (found["mean_recall"], found["start_mean_recall"]) == pytest.approx((kept["score"], kept["start"]))
    assert kept["score"] > kept["start"] + 0.15 and kept["step"] > 24
    torch.testing.assert_close(vtssl.load(unbroken / "untrained").state_dict(), vtssl.load(deep_siglip).state_dict())


def test_each_image_passes_the_trunk_once_for_all_stages(settings, tmp_path, monkeypatch):
    seen, collate = [], ImageTower.collate
    monkeypatch.setattr(ImageTower, "collate", lambda tower, items: seen.extend(items) or collate(tower, items))
    monkeypatch.setattr("vtssl.training.prices._measured", lambda job, config: PRICES)
    vtssl.pretrain(adapt(settings, tmp_path))
    assert len(seen) == 256 + 64


def test_folds_prove_a_fitted_head_that_six_validation_images_could_not(settings, tmp_path, command):
    few = {"data.val": colours.captioned(tmp_path, "few", 6), "train.lr": 0.0}
    run = vtssl.pretrain(adapt(settings, tmp_path / "run", few))
    assert Run(run).read_kept()["fitted"] == "text head"
    before, after = weights(run / "untrained"), weights(run)
    changed = {name for name in after if not after[name].equal(before[name])}
    assert changed == {"text_head.weight", "text_head.bias", "log_temperature", "logit_bias"}
    found = vtssl.evaluate(run, {"data.val": settings["data.val"]})["retrieval"]
    assert found["change_mean_recall_low"] > 0
    assert "fitted in closed form" in (run / "report.html").read_text()
    assert command("export", run, "--format", "original", "--out", "exported").code == 0
    assert "fitted its text head" in (tmp_path / "exported/README.md").read_text()


def test_the_sigmoid_still_tells_pairs_from_others_after_a_softmax_loss(unbroken, settings):
    images = [settings["data.val"].with_suffix("") / f"{number}.png" for number in (0, 63)]
    chances = vtssl.load(unbroken).similarity(images, ["dog two red", "ball a beside"], logits=True).sigmoid()
    assert chances.diagonal().min() > 1 / 64 > chances.flip(0).diagonal().max()


KILLED = """
import os, pkgutil, signal, sys
from vtssl.cli import main
owner, name, calls = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3]), -1, -1))
real = getattr(owner, name)
setattr(owner, name, lambda *own: real(*own) if next(calls) else os.kill(os.getpid(), signal.SIGKILL))
main(["pretrain", *sys.argv[4:]])
"""


@pytest.mark.parametrize(
    "moment",
    [
        ("vtssl.training.text_head", "_fitted", 0),
        ("vtssl.training.stages", "_revised", 0),
        ("vtssl.training.stages", "_revised", 1),
        ("vtssl.training.validation:Validator", "after_step", 12),
        ("vtssl.training.validation:Validator", "after_step", 41),
    ],
    ids=["in the fit", "after the fit", "after the heads", "in the heads", "in the blocks"],
)
def test_a_process_that_is_killed_resumes_bit_for_bit(moment, settings, unbroken, tmp_path):
    (script := tmp_path / "killed.py").write_text(KILLED)
    done = run_forked(script, *moment, *flags(settings), "--out", tmp_path / "run")
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert_same_weights(vtssl.pretrain(adapt(settings, tmp_path / "run")), unbroken)


@pytest.mark.parametrize("step", [0, 7, 24, 27, 63], ids=["before any", "heads", "between", "early in blocks", "last"])
def test_a_crash_in_any_stage_resumes_bit_for_bit_and_leaves_the_best_so_far(step, settings, unbroken, tmp_path):
    crash(adapt(settings, tmp_path), at=step)
    so_far = Run(tmp_path).read_kept()
    assert so_far["score"] > so_far["start"]
    assert not Run(tmp_path).is_finished
    run = vtssl.pretrain(adapt(settings, tmp_path))
    assert_same_weights(run, unbroken)
    assert (column(run, "loss"), Run(run).read_kept()) == (column(unbroken, "loss"), Run(unbroken).read_kept())


@pytest.mark.parametrize(
    ("owner", "name", "call"), [(CachedTower, "_vectors", 9), (stages, "_save", 1), (stages, "_save", 2)]
)
def test_a_crash_in_the_pass_or_before_a_stage_has_saved_resumes_bit_for_bit(
    owner, name, call, settings, unbroken, tmp_path, monkeypatch
):
    calls, work = [], getattr(owner, name)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("vtssl.training.prices._measured", lambda job, config: PRICES)
        patch.setattr(owner, name, lambda *a, **k: 1 / 0 if calls.append(1) or len(calls) == call else work(*a, **k))
        vtssl.pretrain(adapt(settings, tmp_path))
    assert_same_weights(vtssl.pretrain(adapt(settings, tmp_path)), unbroken)


def test_two_processes_take_the_same_stages(settings, unbroken, tmp_path):
    run_ranks(2, PRETRAIN, *flags(settings), "--out", tmp_path / "run")
    assert column(tmp_path / "run", "loss") == pytest.approx(column(unbroken, "loss"), abs=2e-2)


def test_more_epochs_lengthen_the_last_stage(settings, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    vtssl.pretrain(adapt(settings, run, {"train.epochs": 6, "train.patience": 9}))
    assert [own["steps"] for own in Run(run).read_launch().stages[1:]] == [24, 48]
    assert Run(run).read_kept()["score"] >= Run(unbroken).read_kept()["score"]


@pytest.mark.parametrize("slowness", [1, 2])
@pytest.mark.parametrize("minutes", [0.8, 1.5])
def test_a_run_ends_within_its_minutes_even_on_a_machine_that_slows_down(minutes, slowness, free, clock, tmp_path):
    clock.slowness = slowness
    run = vtssl.pretrain(adapt(free, tmp_path, {"train.minutes": minutes}))
    assert 0.5 * 60 * minutes < clock.now < 1.1 * 60 * minutes
    assert Run(run).is_finished
    assert vtssl.load(run / "untrained").image_tower.resize.size == 28


def test_stored_steps_resume_bit_for_bit_whatever_the_machine_is_like_then(free, clock, tmp_path):
    crash(adapt(free, tmp_path / "one", {"train.minutes": 1.5}), at=7)
    shutil.copytree(tmp_path / "one", tmp_path / "other")
    planned = Run(tmp_path / "one").read_launch().stages
    for name, clock.slowness in (("one", 1), ("other", 0.1)):
        vtssl.pretrain(adapt(free, tmp_path / name, {"train.minutes": 1.5}))
    assert Run(tmp_path / "other").read_launch().stages == planned
    assert_same_weights(tmp_path / "one", tmp_path / "other")


def test_more_minutes_continue_and_the_same_do_not(free, clock, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run = vtssl.pretrain(adapt(free, tmp_path, {"train.minutes": 0.8}))
    losses, score = column(run, "loss"), Run(run).read_kept()["score"]
    vtssl.pretrain(adapt(free, run, {"train.minutes": 0.8}))
    assert "A greater train.minutes would extend it" in caplog.text
    crash(adapt(free, run, {"train.minutes": 2}), at=len(losses) + 1)
    assert not Run(run).is_finished
    vtssl.pretrain(adapt(free, run, {"train.minutes": 2}))
    assert column(run, "loss")[: len(losses)] == losses != column(run, "loss")
    assert Run(run).read_kept()["score"] >= score
    assert vtssl.load(run).image_tower.resize.size == 20


def test_a_long_budget_goes_on_to_more_blocks_and_says_why_it_ends_early(free, clock, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run = vtssl.pretrain(adapt(free, tmp_path, {"train.minutes": 100}))
    assert outline(run)[-1] == ("train", 4)
    assert re.search(r"has taken .* of its 100.0 minutes, since", caplog.text)


def test_a_start_that_is_kept_has_its_own_resolution_again(deep_siglip, clock, tmp_path):
    wrong = colours.settings(deep_siglip, tmp_path, shuffled=True)
    run = vtssl.pretrain(adapt(wrong, tmp_path / "run", {"train.minutes": 0.8}))
    assert Run(run).read_launch().stages[0]["settings"]["data.image_size"] == 20
    torch.testing.assert_close(vtssl.load(run).state_dict(), vtssl.load(deep_siglip).state_dict(), rtol=0, atol=0)


def test_too_short_a_budget_is_refused_with_one_that_would_do(free, clock, tmp_path):
    with pytest.raises(vtssl.Error, match="the least that is of any use") as refusal:
        vtssl.pretrain(adapt(free, tmp_path, {"train.minutes": 0.1}))
    assert not Run(tmp_path).description.exists()
    enough = float(re.search(r"--train.minutes ([\d.]+) or more", str(refusal.value))[1])
    assert Run(vtssl.pretrain(adapt(free, tmp_path, {"train.minutes": enough}))).is_finished


def test_minutes_shorten_any_preset_and_more_of_them_finish_its_epochs(scenes, clock, tmp_path, monkeypatch):
    monkeypatch.setattr("vtssl.training.prices._measured", lambda job, config: PRICES._replace(image=0, text=0))
    long = {"train.steps": None, "train.epochs": 20}
    run = vtssl.pretrain(tiny(scenes, tmp_path, long | {"train.minutes": 0.25}))
    assert 10 < len(column(run, "step")) < 45
    assert column(vtssl.pretrain(tiny(scenes, run, long | {"train.minutes": 9})), "step") == list(range(1, 91))


def test_a_dry_run_writes_nothing_and_knows_the_disk(settings, unbroken, command, tmp_path):
    said = command("pretrain", *flags(settings), "--out", "run", "--dry-run")
    assert (said.code, (tmp_path / "run").exists()) == (0, False)
    assert re.search(r"1. Fit the text head to 256 images.*\n.*heads for 24 steps.*\n.*last 3 blocks for 40", said.out)
    folders = ("cache", "checkpoints", "model", "untrained/model")
    used = sum(file.stat().st_size for name in folders for file in (unbroken / name).rglob("*"))
    assert float(re.search(r"([\d.]+) MB of disk", said.out)[1]) == pytest.approx(used / 1e6, rel=0.3)


@pytest.mark.parametrize("preset", ["omniglot", "mlm-small"])
def test_a_dry_run_measures_any_task(preset, drawings, corpus, command):
    data = ["--data.root", drawings] if preset == "omniglot" else ["--data.train", corpus]
    said = command("pretrain", "--config", preset, *data, "--train.batch_size", 8, "--dry-run")
    assert re.search(r"Train the whole model .*\nExpected in all: .* of memory and .* of disk", said.out)


def test_coco_trains_the_last_blocks_and_then_every_weight_and_resumes_in_either(towers, tmp_path, monkeypatch):
    monkeypatch.setattr("vtssl.settings.plan._FEWEST_FOR_WHOLE_TOWERS", 50)
    monkeypatch.setattr("vtssl.settings.plan._LAST_BLOCKS", {"image.trainable_blocks": 1, "text.trainable_blocks": 1})
    small = towers | {"data.image_size": 32, "head.dim": 12, "train.epochs": 2, "train.checkpoint_every": 1}
    small |= {"train.batch_size": 24, "train.keep_checkpoints": 12, "train.precision": "fp32", "data.workers": 0}
    run, unbroken = (vtssl.Config.load("coco", small | {"out": tmp_path / name}) for name in ("run", "unbroken"))
    for step in (3, 6, 9):
        crash(run, at=step)
    run, unbroken = vtssl.pretrain(run), vtssl.pretrain(unbroken)
    assert_same_weights(run, unbroken)
    assert column(run, "loss") == column(unbroken, "loss")

    def changed_by(step):
        now, start = vtssl.load(run / f"checkpoints/step-{step:08d}").state_dict(), weights(run / "untrained")
        blocks = (
            re.match(r"(image|text)_tower.*layer\.(\d)", name) for name in now if not now[name].equal(start[name])
        )
        return {found.groups() for found in blocks if found}

    assert changed_by(6) == {("image", "2"), ("text", "2")}
    assert changed_by(12) == {(side, block) for side in ("image", "text") for block in "012"}


def test_cocos_plan_counts_the_cache_of_the_last_blocks(towers, command, monkeypatch):
    monkeypatch.setattr("vtssl.settings.plan._FEWEST_FOR_WHOLE_TOWERS", 50)
    monkeypatch.setattr("vtssl.settings.plan._LAST_BLOCKS", {"image.trainable_blocks": 1, "text.trainable_blocks": 1})
    small = [*flags(towers | {"data.image_size": 64, "train.precision": "fp32"})[2:], "--dry-run"]
    plans = [command("pretrain", *small, "--data.cache_gigabytes", size).out for size in (0, 1)]
    assert re.search(r"Fit the heads.*\n.*Train the last 1 blocks.*\n.*Train the whole towers", plans[1])
    without, cached = (float(re.search(r"([\d.]+) MB of disk", plan)[1]) for plan in plans)
    assert cached - without > 96 * 65 * 16 * 4 / 1e6  # Images, tokens, width and bytes.


def test_coco_trains_by_a_users_term_alone(towers, tmp_path):
    own = {"objective.contrastive": 0, "objective.inverse": 0, "train.batch_size": 72, "train.epochs": 2}
    config = vtssl.Config.load("coco", towers | own | {"data.image_size": 32, "out": tmp_path})
    assert len(column(vtssl.pretrain(config, terms={"mse": vtssl.Term(torch.nn.functional.mse_loss)}), "mse")) == 2
