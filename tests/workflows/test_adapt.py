"""The presets `adapt` and `adapt-small`, from the command to the model."""

import json
import logging
import signal

import pytest
import torch
from adapting import adapting
from crashing import crash
from launching import PRETRAIN, run_ranks
from support import assert_same_weights, column, metrics, settings_file, tiny, weights

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data
from vtssl.storage.runs import Run
from vtssl.training.step import Step

LAST = {"train.keep": "last", "train.patience": None}
EVERYTHING = {"text.lora_rank": 2, "image.patch_dropout": 0.5, "train.micro_batch_size": 6}
EVERYTHING |= {"train.checkpoint_every": 3}


def test_cached_trunks_give_the_losses_and_gradients_of_recomputed_ones(towers, tmp_path):
    towers = towers | {"image.patch_dropout": 0.5}
    cached = vtssl.pretrain(adapting(towers, tmp_path / "cached", LAST))
    plain = vtssl.pretrain(adapting(towers, tmp_path / "plain", LAST | {"data.cache_gigabytes": 0}))
    full = vtssl.pretrain(adapting(towers, tmp_path / "full", LAST | {"data.cache_gigabytes": 2e-5}))
    assert [len(list(run.glob("cache/*/rows"))) for run in (cached, plain)] == [2, 0]
    for name in ("loss", "gradient_norm"):
        assert column(cached, name) == pytest.approx(column(plain, name), rel=1e-3)
        assert column(full, name) == pytest.approx(column(plain, name), rel=1e-3)
    start, end = weights(cached / "untrained"), weights(cached)
    blocks = {name.split(".layer.")[0][:4] + name.split(".")[4] for name in end if ".layer." in name}
    moved = {n.split(".layer.")[0][:4] + n.split(".")[4] for n in end if ".layer." in n and not end[n].equal(start[n])}
    assert (len(blocks), moved) == (6, {"imag2", "text1", "text2"})


@pytest.mark.parametrize("keep", ["best", "last"])
def test_a_run_with_every_setting_resumes_bit_for_bit(keep, towers, tmp_path):
    settings = EVERYTHING | {"train.keep": keep}
    unbroken = vtssl.pretrain(adapting(towers, tmp_path / "unbroken", settings))
    for step in (1, 7):
        crash(adapting(towers, tmp_path / "run", settings), at=step)
    resumed = vtssl.pretrain(adapting(towers, tmp_path / "run", settings))
    assert_same_weights(resumed, unbroken)
    assert column(resumed, "loss") == column(unbroken, "loss")
    assert Run(resumed).read_kept() == Run(unbroken).read_kept()


@pytest.mark.parametrize("signalled", [4, 9], ids=["a validating step", "the last step"])
def test_a_validation_that_a_signal_cut_off_is_made_on_resuming(signalled, towers, tmp_path, monkeypatch):
    unbroken, call = vtssl.pretrain(adapting(towers, tmp_path / "unbroken")), Step.__call__

    def signalling(self, batch, step, *rest):
        if step == signalled:
            signal.raise_signal(signal.SIGTERM)
        return call(self, batch, step, *rest)

    monkeypatch.setattr(Step, "__call__", signalling)
    with pytest.raises(vtssl.Error, match=f"saved at step {signalled + 1}"):
        vtssl.pretrain(adapting(towers, tmp_path / "run"))
    assert Run(vtssl.pretrain(adapting(towers, tmp_path / "run"))).read_kept() == Run(unbroken).read_kept()


def test_a_run_whose_first_step_failed_says_so_and_may_start_anew(towers, tmp_path, caplog):
    crash(adapting(towers, tmp_path), at=0)
    vtssl.load(tmp_path)
    assert "has not finished, so this is its model of step 0" in caplog.text
    caplog.clear()
    vtssl.load(vtssl.pretrain(adapting(towers, tmp_path, {"train.batch_size": 8})))
    assert "has not finished" not in caplog.text


def test_a_run_with_adapters_saves_plain_models_that_score_as_it_did(towers, tmp_path):
    run = vtssl.pretrain(adapting(towers, tmp_path, LAST | {"image.lora_rank": 2, "text.lora_rank": 2}))
    start, end, name = weights(run / "untrained"), weights(run), "text_tower.backbone.encoder.layer.2.output.dense."
    assert end.keys() == start.keys()
    assert torch.linalg.matrix_rank(end[name + "weight"] - start[name + "weight"], atol=1e-6) == 2
    assert end[name + "bias"].equal(start[name + "bias"])
    found = vtssl.evaluate(run, report=False)["retrieval"]
    for key in ("mean_recall", "standard_text_to_image_r5", "standard_image_to_text_r1"):
        assert metrics(run)[-1][f"val_{key}"] == pytest.approx(found[key])
    torch.testing.assert_close(vtssl.load(run / "checkpoints/step-00000010").state_dict(), vtssl.load(run).state_dict())


@pytest.mark.slow
def test_two_processes_give_the_losses_and_the_choice_of_one(towers, tmp_path):
    settings = EVERYTHING | {"text.dropout": 0.0, "train.batch_size": 15, "data.captions_per_image": 2}
    alone = vtssl.pretrain(adapting(towers, tmp_path / "alone", settings))
    file = settings_file(adapting(towers, tmp_path / "run", settings), tmp_path / "mine.yaml")
    assert "on 2 x cpu" in run_ranks(2, PRETRAIN, "--config", file)[0]
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), abs=1e-3)
    assert Run(tmp_path / "run").read_kept() == pytest.approx(Run(alone).read_kept(), abs=1e-3)


def test_a_users_term_gets_a_row_for_each_caption_and_the_image_tower_each_image_once(towers, tmp_path):
    seen = []

    def note(x, s):
        seen.append((x.detach(), s.detach()))
        return (x - s).square().mean()

    config = adapting(towers, tmp_path, LAST | {"train.steps": 1, "data.captions_per_image": 2})
    vtssl.pretrain(config, terms={"mine": vtssl.Term(note, joint=True)})
    x, s = seen[0]
    assert (len(x), len(s), len(x.unique(dim=0))) == (32, 32, 16)
    assert x[::2].equal(x[1::2])
    assert not s[::2].equal(s[1::2])


def test_a_run_that_only_harms_keeps_its_start_and_says_so(towers, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    run = vtssl.pretrain(adapting(towers, tmp_path, {"train.lr": 3.0}))
    assert "did not clearly beat the starting weights" in caplog.text
    assert_same_weights(run, run / "untrained")
    found = vtssl.evaluate(run)["retrieval"]
    assert found["mean_recall"] == found["start_mean_recall"] == pytest.approx(Run(run).read_kept()["start"])
    page = (run / "report.html").read_text()
    assert "did not clearly beat" in page
    assert 'alt="Mean recall by step"' in page


@pytest.mark.slow
def test_a_run_that_learns_keeps_its_best_and_has_a_model_all_along(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("vtssl.training.checkpointer._SECONDS_BETWEEN_MODELS", 0)
    config = tiny(scenes, tmp_path, {"train.keep": "best", "train.steps": 150, "train.lr": 0.01, "head.dim": 16})
    crash(config, at=1)
    assert_same_weights(tmp_path, tmp_path / "untrained")
    crash(config, at=149)
    recalls = {row["step"]: row["val_mean_recall"] for row in metrics(tmp_path) if "val_mean_recall" in row}
    assert Run(tmp_path).model_step() == max(recalls, key=recalls.get)
    kept = Run(vtssl.pretrain(config)).read_kept()
    assert kept["score"] >= max(recalls.values()) > kept["start"] + kept["noise"]
    assert vtssl.evaluate(tmp_path, report=False)["retrieval"]["mean_recall"] == pytest.approx(kept["score"])


def test_a_run_out_of_patience_is_finished_until_it_gets_more(towers, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = {"train.lr": 0.0, "train.steps": 40, "train.patience": 1}
    run = vtssl.pretrain(adapting(towers, tmp_path, settings))
    assert len(metrics(run)) == 9  # Two validations, in epochs of four and a half steps.
    vtssl.pretrain(adapting(towers, tmp_path, settings | {"train.steps": 50}))
    assert "A greater train.patience would extend it" in caplog.text
    assert len(metrics(vtssl.pretrain(adapting(towers, tmp_path, settings | {"train.patience": 2})))) == 14


def test_a_task_without_captions_chooses_by_its_loss(drawings, tmp_path):
    settings = {"data.root": drawings, "train.keep": "best", "train.steps": 3, "train.batch_size": 6, "out": tmp_path}
    kept = Run(vtssl.pretrain(vtssl.Config.load("omniglot", settings | {"data.workers": 0}))).read_kept()
    assert kept["metric"] == "loss"
    assert kept["score"] >= max(kept["start"], -metrics(tmp_path)[-1]["val_loss"])


def test_unreadable_validation_images_are_left_out_of_the_recall(towers, own_scenes, tmp_path):
    next((own_scenes / "val2017").iterdir()).write_bytes(b"broken")
    run = vtssl.pretrain(adapting(towers | {"data.root": own_scenes}, tmp_path / "run", LAST | {"train.steps": 1}))
    found = vtssl.evaluate(run, report=False)["retrieval"]
    assert (found["images"], found["mean_recall"]) == (23, pytest.approx(metrics(run)[-1]["val_mean_recall"]))


@pytest.mark.parametrize("kind", ["siglip", "open_clip"])
def test_adapt_fits_itself_to_fifty_pairs_and_what_the_user_sets_wins(kind, aligned, scenes, command, tmp_path):
    records = list(Splits(Data(root=str(scenes))).train)[:50]
    lines = [json.dumps({"image": str(image), "caption": texts[0]}) for image, texts, _ in records]
    (tmp_path / "few.jsonl").write_text("\n".join(lines))
    flags = ["pretrain", "--config", "adapt", "--init", aligned(kind), "--data.train", "few.jsonl"]
    assert command(*flags).code == 0
    config, preset = Run(tmp_path / "runs/adapt").read_config(), vtssl.Config.load("adapt")
    assert config.train.batch_size < 45 / 2
    assert (config.data.captions_per_image, config.data.image_size, config.train.lr) == (1, 32, preset.train.lr)
    assert "is finished" in command(*flags).err
    assert command(*flags, "--train.batch_size", 40, "--train.epochs", 1, "--out", "mine").code == 0
    assert [own["steps"] for own in Run(tmp_path / "mine").read_launch().stages if own["name"] == "train"] == [2, 2]


def test_small_images_are_not_enlarged_beyond_half_of_the_presets_size(towers, tmp_path):
    run = vtssl.pretrain(vtssl.Config.load("adapt-small", towers | {"train.steps": 0, "out": tmp_path}))
    assert Run(run).read_config().data.image_size == vtssl.load(run).image_tower.resize.size == 112


def test_without_a_validation_set_the_last_weights_are_kept_with_a_warning(towers, scenes, tmp_path, caplog):
    rows = [{"image": str(image), "captions": texts} for image, texts, _ in Splits(Data(root=str(scenes))).train]
    config = adapting(towers | {"data.root": None}, tmp_path, {"data.val_share": 0, "train.steps": 2})
    run = vtssl.pretrain(config, dataset=rows)
    assert "no validation set to choose by" in caplog.text
    assert not weights(run)["head.weight"].equal(weights(run / "untrained")["head.weight"])
