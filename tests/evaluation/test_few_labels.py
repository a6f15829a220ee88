import json

import numpy as np
import pytest
import torch
import yaml
from sklearn.linear_model import LogisticRegression
from support import TINY, tiny_views

import vtssl
from vtssl.evaluation import few_labels, shifts
from vtssl.storage.runs import Run
from vtssl.workflows.evaluate import measure


def test_a_draw_has_so_many_of_each_class_and_holds_the_smaller_draws():
    labels = np.eye(3, dtype=bool)[[0] * 9 + [1] * 6 + [2] * 2]
    places, other = (few_labels.places_in_class(labels, seed) for seed in (0, 1))
    assert [labels[places < k].sum(axis=0).tolist() for k in (1, 5)] == [[1, 1, 1], [5, 5, 2]]
    assert places.tolist() != other.tolist()


def test_the_probe_is_scikit_learns_and_never_predicts_an_absent_class():
    torch.manual_seed(0)
    z, scored, classes = torch.randn(15, 40), torch.randn(50, 40), np.arange(15) % 3
    found = few_labels._logits(z, np.eye(4, dtype=bool)[classes], scored, exclusive=True)
    expected = LogisticRegression(C=few_labels._LOGIT_VARIANCE / 40, tol=1e-8).fit(z, classes).predict_proba(scored)
    np.testing.assert_allclose(torch.tensor(found).softmax(dim=1), np.pad(expected, [(0, 0), (0, 1)]), atol=0.01)


@pytest.fixture
def run(drawings, tmp_path):
    changes = {"data.val_share": 0.2, "probe.shots": None, "data.hold_out": "images", "image.options.features": 32}
    return vtssl.pretrain(tiny_views(drawings, tmp_path / "run", changes))


def test_more_labels_do_better_and_all_labels_are_the_linear_probe(run):
    results = vtssl.evaluate(run)
    few = results["few_labels"]
    assert few["baseline_top1_1"] < few["top1_1_low"] < few["top1_1"] < few["top1_1_high"] < few["top1_5"]
    assert (few["top1_all"], "top1_20" in few, "start_top1_5" in few) == (results["linear"]["top1"], False, True)
    assert "How many labels it takes" in (run / "report.html").read_text()


def test_a_shift_that_changes_nothing_costs_nothing_and_evaluate_keeps_the_result(run, monkeypatch):
    monkeypatch.setitem(shifts.SHIFTS, "blur", lambda image: image.point(lambda _: 255))
    result = measure(Run(run), ["shifts"], {})["shifts"]
    # The drawings are grey already.
    assert result["top1_grey"] == result["top1_hue"] == result["baseline_top1_grey"] > 2 * result["top1_blur"]
    assert "shifts" not in vtssl.evaluate(run)
    assert "Probe under shifts" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_sweep_scores_the_test_set_apart_and_only_after_validation(scenes, command, tmp_path):
    files = sorted((scenes / "val2017").iterdir())[:9]
    (tmp_path / "test.csv").write_text("image,caption\n" + "".join(f"{file},number {file.stem}\n" for file in files))
    sweep = {"settings": TINY | {"preset": "demo", "data.root": str(scenes)}, "measure": ["retrieval.mean_recall"]}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    on_val = ["sweep", "sweep.yaml", "--out", "out"]
    on_test = [*on_val, "--split", "test", "--data.test", "test.csv"]
    assert "choose on validation" in command(*on_test).err
    assert "±" in command(*on_val).out
    before = (tmp_path / "out/results.csv").read_bytes()
    assert command(*on_test).code == 0
    (row,), (file,) = (
        json.loads((tmp_path / "out/test/sweep.json").read_text())["rows"],
        tmp_path.glob("out/*/*/eval/test/retrieval.json"),
    )
    result = json.loads(file.read_text())
    assert (result["images"], row["figures"]) == (9, {"retrieval.mean_recall": result["mean_recall"]})
    assert row["intervals"] == {"retrieval.mean_recall": [result["mean_recall_low"], result["mean_recall_high"]]}
    assert (tmp_path / "out/results.csv").read_bytes() == before
