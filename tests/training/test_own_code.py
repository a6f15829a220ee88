"""`vtssl.pretrain` with a user's data set, transform, terms and callbacks."""

import io
import random
import re
import shutil
import sys
from types import ModuleType

import datasets
import numpy as np
import pytest
import torch
from crashing import TEN, crash
from launching import run_ranks
from own_terms import Decorrelation, own_terms
from PIL import Image, ImageEnhance, ImageOps
from support import assert_same_weights, column, edit_json, metrics, one_tower, settings_file, stories, tiny, tiny_views

import vtssl
from vtssl.console import log
from vtssl.data.sources.splits import Splits
from vtssl.reporting.report import write_report
from vtssl.settings.sections import Data
from vtssl.storage.runs import Run
from vtssl.training.checkpoints import list_checkpoints


@pytest.fixture(scope="module")
def splits(scenes):
    source = Splits(Data(root=str(scenes)), labels=True)
    return {
        name: [{"image": str(image), "captions": captions, "labels": labels} for image, captions, labels in records]
        for name, records in (("dataset", source.train), ("val_dataset", source.val))
    }


def as_hugging_face(rows):
    names = sorted({label for row in rows for label in row["labels"]})
    held = [
        row | {"image": Image.open(row["image"]).copy(), "labels": [*map(names.index, row["labels"])]} for row in rows
    ]
    return datasets.Dataset.from_list(held).cast_column("labels", datasets.List(datasets.ClassLabel(names=names)))


def as_bytes(row):
    Image.open(row["image"]).save(file := io.BytesIO(), "BMP")
    return row | {"image": file.getvalue()}


FORMS = {
    "paths": lambda rows: rows,
    "bytes": lambda rows: [as_bytes(row) for row in rows],
    "PIL": lambda rows: tuple(
        row | {"image": Image.open(row["image"]), "labels": tuple(row["labels"])} for row in rows
    ),
    "a row a caption": lambda rows: [
        {"image": Image.open(row["image"]), "caption": text, "label": row["labels"]}
        for row in rows
        for text in row["captions"]
    ],
    "Hugging Face": as_hugging_face,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_data_set_in_any_form_is_evaluated_as_its_files_are(form, splits, own_run):
    expected = vtssl.evaluate(own_run, report=False)
    found = vtssl.evaluate(own_run, **{name: FORMS[form](rows) for name, rows in splits.items()})
    # `rows` is a hash of the images' names, and `validated_on` goes by their bytes. A data set has its own of both.
    own = {key: found["retrieval"][key] for key in ("rows", "validated_on")}
    assert found["retrieval"] == expected["retrieval"] | own | {"data": "val_dataset"}
    for key in ("micro_roc_auc", "average_precision/star", "train_images"):
        assert found["linear"][key] == pytest.approx(expected["linear"][key], abs=1e-3)


def test_a_data_set_trains_as_a_manifest_of_its_rows_does(splits, tmp_path):
    datasets.Dataset.from_list(splits["dataset"]).to_json(tmp_path / "rows.jsonl")
    files = vtssl.pretrain(tiny(None, tmp_path / "files", {"data.train": tmp_path / "rows.jsonl"}))
    own = vtssl.pretrain(tiny(None, tmp_path / "own", {"data.workers": 1}), dataset=splits["dataset"])
    assert_same_weights(own, files)
    assert metrics(own)[-1]["val_loss"] == metrics(files)[-1]["val_loss"]


def test_labelled_texts_and_tensor_labels_fine_tune(tmp_path):
    rows = [{"text": text[0], "label": torch.tensor(len(animal) + (animal == "dog"))} for animal, text in stories(40)]
    run = vtssl.pretrain(one_tower("finetune-text", None, tmp_path), dataset=rows)
    assert sorted(vtssl.load(run).classes) == ["3", "4"]
    assert vtssl.linear_eval(run, dataset=rows)["texts"] == 4


def test_evaluation_asks_for_the_data_sets_that_the_run_had(splits, scenes, command):
    run = vtssl.pretrain(tiny(scenes, "run"), **splits)
    assert "vtssl.evaluate(run, dataset=..., val_dataset=...)" in command("evaluate", run).err
    with pytest.raises(vtssl.Error, match=r"run, val_dataset=\.\.\.\)"):
        vtssl.evaluate(run, dataset=splits["dataset"])
    assert command("evaluate", run, "--data.root", scenes).code == 0


def wobble(image):
    """Draws from each of the three global generators."""
    image = ImageEnhance.Brightness(image.rotate(random.uniform(-20, 20))).enhance(np.random.uniform(0.5, 1.5))
    return ImageOps.invert(image) if torch.rand(()) < 0.5 else image


@pytest.mark.parametrize("task", ["captions", "frozen", "views", "rotation"])
def test_a_transform_is_seeded_and_leaves_the_callers_generators_alone(task, scenes, drawings, tmp_path):
    def train(name, changes=None, **own):
        make = {
            "captions": lambda more: tiny(scenes, tmp_path / name, more),
            "frozen": lambda more: tiny(scenes, tmp_path / name, more | {"image.frozen": True, "augment.flip": False}),
            "views": lambda more: tiny_views(drawings, tmp_path / name, more),
            "rotation": lambda more: one_tower("rotation", scenes, tmp_path / name, more),
        }
        return column(vtssl.pretrain(make[task](changes or {}), **own), "loss")

    before = random.getstate(), np.random.get_state()[1].tolist()
    losses = train("one", transform=wobble)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert losses == train("workers", {"data.workers": 1}, transform=wobble) != train("plain")


def test_a_transform_sees_whole_training_images_and_makes_each_view_apart(scenes, drawings, tmp_path):
    seen = []
    vtssl.pretrain(tiny(scenes, tmp_path / "captions"), transform=lambda image: seen.append(image.size) or image)
    assert seen == [(48, 48)] * 4 * 16
    still = {"data.pairs": "two_views", "augment.min_crop": 1, "views.rotation": 0, "views.shift": 0}
    run = vtssl.pretrain(tiny_views(drawings, tmp_path / "views", still | {"objective.inverse": 1}), transform=wobble)
    assert min(column(run, "inverse")) > 1e-3


def test_terms_are_logged_train_and_resume_bit_for_bit(splits, tmp_path):
    def arguments():
        return splits | {"transform": wobble, "terms": own_terms()}

    rows, unbroken, resumed = [], arguments(), arguments()
    whole = vtssl.pretrain(tiny(None, tmp_path / "whole", TEN), **unbroken, callbacks=[rows.append])
    assert rows == metrics(whole)
    for row in rows:
        weighted = row["contrastive"] + 0.1 * row["inverse"] + 0.4 * row["barlow"] + 0.2 * row["distance"]
        assert row["loss"] == pytest.approx(weighted)
    assert {"val_barlow", "val_accuracy"} < rows[-1].keys()
    assert unbroken["terms"]["barlow"].loss.scale != Decorrelation(8).scale

    crash(tiny(None, tmp_path / "run", TEN), at=8, **arguments())
    resumed["terms"] = dict(sorted(resumed["terms"].items(), key=lambda item: item[0] == "accuracy"))
    assert_same_weights(vtssl.pretrain(tiny(None, tmp_path / "run", TEN), **resumed), whole)
    for name, term in resumed["terms"].items():
        torch.testing.assert_close(term.state_dict(), unbroken["terms"][name].state_dict(), rtol=0, atol=0)
    vtssl.evaluate(whole, **splits)
    assert "<b>barlow</b>" in (whole / "report.html").read_text()


def test_a_resume_that_lacks_what_the_run_had_is_refused_by_name(splits, tmp_path, command):
    config, given = tiny(None, tmp_path / "run", TEN), splits | {"transform": wobble, "terms": own_terms()}
    crash(config, at=4, **given)
    for name in ("dataset", "val_dataset", "transform"):
        with pytest.raises(vtssl.Error, match=rf"\n  {name}: given there, absent now\n"):
            vtssl.pretrain(config, **given | {name: None})
    for barlow, message in (
        ({}, r"terms\['barlow'\]: .*Decorrelation.* there, absent now"),
        ({"barlow": vtssl.Term(Decorrelation(8), weight=1, joint=True)}, r"'weight': 0\.4.* there, .*'weight': 1\.0"),
        ({"barlow": vtssl.Term(Decorrelation(9), weight=0.4, joint=True)}, r"terms do not fit.*barlow\.loss\.expander"),
    ):
        others = {name: term for name, term in own_terms().items() if name != "barlow"}
        with pytest.raises(vtssl.Error, match=message):
            vtssl.pretrain(config, **given | {"terms": others | barlow})
    with pytest.raises(vtssl.Error, match="texts or labels have changed"):
        vtssl.pretrain(config, **given | {"dataset": splits["dataset"][1:]})
    done = command("pretrain", "--config", tmp_path / "run/config.yaml")
    assert (done.code, "dataset: given there" in done.err, "terms['distance']" in done.err) == (2, True, True)


def test_a_term_alone_can_be_all_that_trains(scenes, tmp_path):
    frozen = {"image.frozen": True, "objective.contrastive": 0, "head.kind": "identity", "train.micro_batch_size": 3}
    loss = Decorrelation(4 * 4)
    config = tiny(scenes, tmp_path, frozen | {"data.pairs": "two_views"})
    run = vtssl.pretrain(config, terms={"mine": vtssl.Term(loss, joint=True)})
    assert (column(run, "loss"), loss.scale.item() != pytest.approx(0.7)) == (column(run, "mine"), True)


def mean_distance(x, s):
    return (x - s).abs().mean()


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"dataset": "captions.csv"}, "for files set data.train"),
        ({"dataset": {"train": []}}, "For a DatasetDict pass one split"),
        ({"dataset": [("a.jpg", "a dog")]}, "dataset, row 0 should be"),
        ({"dataset": [{"picture_file": "a.jpg"}]}, "no column of image paths, only 'picture_file'"),
        ({"dataset": [{"image": torch.zeros(3, 4, 4), "caption": "a"}]}, "row 0: .* a Tensor"),
        ({"dataset": []}, "dataset lists no image"),
        ({"transform": np.asarray}, "returned a ndarray, but must return a PIL image"),
        ({"terms": {"mine": mean_distance}}, r"vtssl\.Term\(loss\)"),
        ({"terms": {"lr": vtssl.Term(mean_distance)}}, "cannot be named 'lr'"),
        ({"terms": {"inverse": vtssl.Term(mean_distance)}}, "cannot be named 'inverse'"),
        ({"terms": {"mine": vtssl.Term(torch.sub)}}, r"sub returned a tensor of shape \(2, 8\)"),
        ({"callbacks": print}, "list of functions"),
        ({"callback": [print]}, "Did you mean callbacks?"),
    ],
)
def test_a_mistake_is_explained(own, message, scenes, tmp_path):
    with pytest.raises(vtssl.Error, match=message):
        vtssl.pretrain(tiny(scenes, tmp_path), **own)


def test_what_a_task_cannot_use_is_refused(corpus, tmp_path):
    config = one_tower("mlm", corpus, tmp_path)
    for own, message in (
        ({"terms": {"mine": vtssl.Term(mean_distance)}}, "has only one"),
        ({"transform": wobble}, "a task that reads images"),
        ({"dataset": [{"text": "a"}]}, r"Both dataset and data\.train"),
    ):
        with pytest.raises(vtssl.Error, match=message):
            vtssl.pretrain(config, **own)


def test_a_notebook_shows_the_progress_that_a_script_leaves_to_logging(trained, scenes, tmp_path, monkeypatch, capsys):
    config = tiny(scenes, shutil.copytree(trained, tmp_path / "run"), {"train.steps": 10})
    monkeypatch.setattr(log, "propagate", False)
    monkeypatch.setattr(log, "handlers", [])
    vtssl.pretrain(config)
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", ModuleType("ipykernel"))
    vtssl.pretrain(config)
    assert "is finished" in capsys.readouterr().err


def test_a_metric_that_is_not_finite_is_logged_as_null_and_reported(scenes, tmp_path):
    terms = {"mine": vtssl.Term(lambda x, s: x.new_tensor(torch.nan), weight=0)}
    run = vtssl.pretrain(tiny(scenes, tmp_path), terms=terms)
    assert {(row["mine"], row["skipped"]) for row in metrics(run)} == {(None, False)}
    assert (metrics(run)[-1]["val_mine"], metrics(run)[-1]["val_loss"] > 0) == (None, True)
    assert "<b>mine</b>" in write_report(Run(run)).read_text()


def with_bank(size=64):
    from lightly.loss import NTXentLoss

    torch.manual_seed(0)
    return {"mine": vtssl.Term(NTXentLoss(memory_bank_size=(size, 8)), joint=True)}


@pytest.mark.slow
def test_a_memory_bank_resumes_and_a_checkpoint_without_it_still_loads(scenes, tmp_path):
    whole = vtssl.pretrain(tiny(scenes, tmp_path / "whole", TEN), terms=with_bank())
    config = tiny(scenes, tmp_path / "run", TEN)
    crash(config, at=4, terms=with_bank())
    with pytest.raises(vtssl.Error, match=r"bank is \[64, 8\] there, \[32, 8\] now"):
        vtssl.pretrain(config, terms=with_bank(32))
    assert column(vtssl.pretrain(config, terms=with_bank()), "mine") == column(whole, "mine")

    (newest, *_) = list_checkpoints(Run(whole))
    (newest / "terms.safetensors").unlink()
    edit_json(newest / "state.json", lambda state: state["sha256"].pop("terms.safetensors"))
    assert len(metrics(vtssl.pretrain(tiny(scenes, whole, TEN | {"train.steps": 11}), terms=with_bank()))) == 11


@pytest.mark.parametrize("error", [StopIteration, KeyboardInterrupt])
def test_a_callback_that_raises_leaves_a_checkpoint_of_its_step(error, trained, scenes, tmp_path):
    def stop(row):
        if row["step"] == 3:
            raise error

    config = tiny(scenes, tmp_path, {"train.steps": 10})
    with pytest.raises(error):
        vtssl.pretrain(config, callbacks=[stop])
    assert vtssl.load(tmp_path / "checkpoints/step-00000003")
    assert_same_weights(vtssl.pretrain(config), trained)


STOPPING = """
import sys, vtssl
try:
    vtssl.pretrain(vtssl.Config.load(sys.argv[1]), callbacks=[lambda row: 1 / (2 - row["step"])])
except Exception as error:
    print("Caught", repr(error))
"""


@pytest.mark.slow
def test_a_callback_that_raises_stops_every_process(scenes, tmp_path):
    outputs = run_ranks(2, "-c", STOPPING, settings_file(tiny(scenes, tmp_path / "run"), tmp_path / "tiny.yaml"))
    assert ["ZeroDivisionError" in output.partition("Caught")[2] for output in outputs] == [True, True]
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-00000002"]


def test_the_advice_for_continuing_a_run_on_a_data_set_works(splits, tmp_path):
    crash(tiny(None, tmp_path), at=1, **splits)
    with pytest.raises(vtssl.Error, match="holds another run") as refusal:
        vtssl.pretrain(tiny(None, tmp_path, {"train.lr": 0.123}), **splits)
    config = eval(re.search(r"vtssl\.Config\.load\(.*\)", str(refusal.value))[0])
    assert vtssl.pretrain(config, **splits) == tmp_path
