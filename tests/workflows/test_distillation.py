import json
import shutil

import numpy as np
import pytest
import torch
from launching import PRETRAIN, run_ranks
from support import assert_same_weights, column, metrics, settings_file, tiny
from text_models import save_text_model

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.network.cached import CachedTower
from vtssl.objectives.distillation import distillation_sum
from vtssl.settings.sections import Data
from vtssl.storage.runs import Run
from vtssl.tasks.base import task_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    save_text_model(folder := tmp_path_factory.mktemp("bert"), "bert")
    return folder


@pytest.fixture
def student(bert, vision_model, tmp_path):
    def config(preset, teacher, changes=None, out="student"):
        own = {"teacher": str(teacher), "text.name": bert, "out": tmp_path / out, "train.precision": "fp32"}
        own |= {"train.batch_size": 8, "train.steps": 6, "data.workers": 0}
        image = {"image.name": vision_model("dinov2"), "data.image_size": 32, "image.trainable_blocks": 1}
        return vtssl.Config.load(preset, own | (image if preset == "distill" else {}) | (changes or {}))

    return config


def test_the_term_is_the_distances_and_the_divergences():
    student, teacher = torch.nn.functional.normalize(torch.randn(2, 5, 2, 4, dtype=torch.float64), dim=3)
    expected = 2 * ((student - teacher) ** 2).sum()
    p, q = (torch.exp(own[:, 0] @ own[:, 1].T / 0.1) for own in (teacher, student))
    for axis in (0, 1):
        wanted, own = p / p.sum(axis, keepdim=True), q / q.sum(axis, keepdim=True)
        expected += (wanted * (wanted / own).log()).sum()
    assert distillation_sum(student, teacher, 0.1, lambda rows: rows).item() == pytest.approx(expected.item() / 2)
    assert distillation_sum(teacher, teacher, 0.1, lambda rows: rows).item() == pytest.approx(0)


@pytest.mark.parametrize("kind", ["linear", "mlp", "identity", "siglip", "open_clip"])
def test_distill_text_keeps_the_teachers_images_and_its_index(kind, student, aligned, scenes, tmp_path):
    is_run = kind in ("linear", "mlp", "identity")
    teacher = vtssl.pretrain(tiny(scenes, tmp_path / "teacher", {"head.kind": kind})) if is_run else aligned(kind)
    run = vtssl.pretrain(
        student("distill-text", teacher, {"train.keep": "last"} | ({} if is_run else {"data.root": scenes}))
    )
    theirs, own, paths = vtssl.load(teacher), vtssl.load(run), sorted((scenes / "val2017").iterdir())
    assert torch.equal(own.encode_images(paths, projected=True), theirs.encode_images(paths, projected=True))
    for name, is_same in (("index_name", True), ("image_identity", True), ("identity", False)):
        assert (getattr(own.embedder(), name)() == getattr(theirs.embedder(), name)()) == is_same
    assert len(column(run, "distillation")) == 6


def test_a_student_comes_closer_to_its_teacher_and_is_scored_and_exported_beside_it(student, trained, scenes, command):
    run = vtssl.pretrain(student("distill", trained, {"train.steps": 60, "train.keep": "last", "train.lr": 0.003}))
    train, teacher = Splits(Data(root=str(scenes))).train, vtssl.load(trained)
    for side, inputs in (("images", [*map(train.image, range(72))]), ("texts", list(train.captions))):
        wanted = getattr(teacher, f"encode_{side}")(inputs, projected=True)
        fitted = getattr(vtssl.load(run / "untrained"), f"encode_{side}")(inputs, projected=True)
        assert (fitted - wanted).norm() < (wanted.mean(dim=0) - wanted).norm()
    losses = [row["val_distillation"] for row in metrics(run) if "val_distillation" in row]
    assert losses[-1] < 0.9 * losses[0]
    assert 0 < vtssl.evaluate(run)["retrieval"]["mean_recall"] <= 1
    assert command("export", run, "--format", "onnx", "--out", "onnx").code == 0
    assert "| its teacher, in PyTorch |" in (run.parent / "onnx/README.md").read_text()
    assert command("export", run, "--format", "original", "--out", "original").code == 2


def test_the_run_records_both_recalls_and_any_card_has_them(student, trained, command, tmp_path):
    kept = Run(run := vtssl.pretrain(student("distill", trained))).read_kept()
    assert kept["student"] == pytest.approx(kept["score"])
    assert command("export", run, "--format", "sentence-transformers", "--out", "out").code == 0
    assert f"its teacher's is {kept['teacher']:.1%}" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("preset", ["distill", "distill-text"])
def test_the_teacher_encodes_each_input_once(preset, student, trained, monkeypatch):
    keys, real = [], CachedTower._vectors

    def watched(tower, entries):
        keys.extend((tower.cache.store.folder.name, entry.key) for entry in entries)
        return real(tower, entries)

    monkeypatch.setattr(CachedTower, "_vectors", watched)
    vtssl.pretrain(student(preset, trained, {"train.steps": 20}))
    assert len(keys) == len(set(keys)) > 96


def test_it_resumes_exactly_in_micro_batches_with_workers_and_only_with_the_same_teacher(student, own_run, scenes):
    fixed = {"train.schedule": "constant", "train.warmup": 0, "train.keep": "last", "train.micro_batch_size": 3}
    whole = vtssl.pretrain(student("distill", own_run, fixed | {"data.workers": 1}, "whole"))
    vtssl.pretrain(student("distill", own_run, fixed | {"train.steps": 3}))
    assert_same_weights(vtssl.pretrain(student("distill", own_run, fixed)), whole)
    vtssl.pretrain(tiny(scenes, own_run, {"train.steps": 12}))
    with pytest.raises(vtssl.Error, match="have changed since"):
        vtssl.pretrain(student("distill", own_run, fixed | {"train.steps": 9}))


def test_two_processes_log_the_losses_of_one(student, trained, tmp_path):
    fixed = {"head.dim": 8, "head.shared": False, "text.dropout": 0.0, "train.batch_size": 7}
    file = settings_file(student("distill", trained, fixed), tmp_path / "s.yaml")
    alone = vtssl.pretrain(vtssl.Config.load(file, {"out": tmp_path / "alone"}))
    run_ranks(2, PRETRAIN, "--config", file)
    assert column(tmp_path / "student", "distillation") == pytest.approx(column(alone, "distillation"), abs=1e-3)


@pytest.fixture
def mixed(scenes, tmp_path):
    """Twenty pairs, ten images with no caption and three texts with no image, of which one is a validation caption."""
    splits = Splits(Data(root=str(scenes)))
    pairs, val = (
        [{"image": str(own.image), "caption": own.captions[0]} for own in rows] for rows in (splits.train, splits.val)
    )
    pairs = [pair for pair in pairs if pair["caption"] not in {own["caption"] for own in val}]
    texts = [{"caption": text} for text in ("a query", "another query", val[0]["caption"])]
    for name, rows in {
        "train": pairs[:20] + [{"image": own["image"]} for own in pairs[20:30]] + texts,
        "val": val,
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"data.train": tmp_path / "train.jsonl", "data.val": tmp_path / "val.jsonl"}, pairs, val


def training_set(config):
    config, warnings = config.resolved(), []
    task = task_of(config)
    records = task.training_records(Splits(config.data, config.task.needs), warnings.append)
    return task.sampler(records, warnings.append).records, warnings


def test_unpaired_images_and_texts_count_unless_they_are_held_out(student, trained, mixed, tmp_path):
    data, pairs, val = mixed
    records, warnings = training_set(config := student("distill", trained, data))
    assert (len(records), warnings) == (30, [])
    assert {"a query", "another query"} < set(records.captions)
    assert val[0]["caption"] not in set(records.captions)
    assert [records[row].captions[0] for row in range(20)] == [pair["caption"] for pair in pairs[:20]]
    assert len(column(vtssl.pretrain(config), "distillation")) == 6

    (tmp_path / "more/cats").mkdir(parents=True)
    for own in (*pairs[30:35], val[0]):
        shutil.copy(own["image"], tmp_path / "more/cats")
    assert len(training_set(student("distill", trained, data | {"data.unpaired": tmp_path / "more"}))[0]) == 35
    (tmp_path / "log.TXT").write_text("\ufeffred heels\r\n\r\nboys' shorts\r\n")
    records, _ = training_set(student("distill", trained, data | {"data.unpaired": tmp_path / "log.TXT"}))
    assert {"red heels", "boys' shorts"} < set(records.captions)


def test_unpaired_data_is_never_held_out_is_all_seen_and_is_not_needed_later(student, trained, mixed, scenes, tmp_path):
    data = {"data.train": mixed[0]["data.val"], "data.val_share": 0.5}
    config = student("distill", trained, data | {"data.unpaired": scenes / "train2017"}).resolved()
    splits = Splits(config.data, config.task.needs)
    assert len(splits.train) + len(splits.val) == 24 == len(training_set(config)[0]) - 72 + len(splits.val)
    (log := tmp_path / "log.txt").write_text("".join(f"query {n}\n" for n in range(600)))
    run = vtssl.pretrain(student("distill-text", trained, data | {"data.unpaired": log, "train.steps": None}))
    config = Run(run).read_config()
    assert Run(run).read_launch().steps * 8 * config.data.captions_per_image > 2 * 600
    log.unlink()
    assert vtssl.evaluate(run)["retrieval"]["mean_recall"] > 0


def test_with_a_term_that_needs_pairs_only_those_are_used(student, trained, mixed):
    records, warnings = training_set(config := student("distill", trained, mixed[0] | {"objective.contrastive": 1}))
    assert (len(records), len(records.captions), len(warnings)) == (20, 20, 2)
    assert np.isfinite(column(vtssl.pretrain(config), "contrastive")).all()


def test_a_student_is_never_scored_on_what_its_teacher_trained_on(student, trained, mixed, scenes):
    run = vtssl.pretrain(student("distill-text", trained, mixed[0]))
    assert TrainedOn.read(run / "model").has(Splits(Data(root=str(scenes))).train).all()


def test_a_dry_run_and_a_time_limit_work(bert, trained, command):
    words = ["pretrain", "--config", "distill-text", "--teacher", trained, "--text.name", bert, "--train.minutes", 5]
    assert "Train the text tower" in command(*words, "--dry-run").out
    assert "its teacher's is" in " ".join(command(*words).err.split())
    assert "its teacher's is" in " ".join(command("evaluate", "runs/distill-text").out.split())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "--teacher"),
        ({"objective.distillation": 0, "objective.contrastive": 1}, "--config distill"),
        ({"init": "other"}, "--image.name"),
        ({"head.dim": 5}, "must be 8"),
        ({"data.unpaired": "x.txt", "objective.inverse": 1}, "other terms"),
    ],
)
def test_settings_that_contradict_are_refused(changes, message, student, trained):
    with pytest.raises(vtssl.Error, match=message):
        vtssl.pretrain(student("distill", trained, changes))


def test_a_teacher_needs_both_towers_and_a_student_some_texts(student, trained, masked_run, scenes):
    with pytest.raises(vtssl.Error, match="has one tower"):
        vtssl.pretrain(student("distill", masked_run, {"data.root": scenes}))
    with pytest.raises(vtssl.Error, match=r"--data\.unpaired"):
        vtssl.pretrain(student("distill", trained, {"data.train": scenes / "train2017", "data.val_share": 0}))


def test_an_empty_source_of_unpaired_data_is_refused(scenes, tmp_path):
    (tmp_path / "queries.txt").write_text("\n \n")
    with pytest.raises(vtssl.Error, match="holds no image and no text"):
        Splits(Data(root=str(scenes), unpaired=str(tmp_path / "queries.txt"))).with_unpaired()
