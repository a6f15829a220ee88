"""The starting model beside the trained one, `vtssl compare`, and results on other data."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import tiny, tiny_views

import vtssl
from vtssl.evaluation import bootstrap
from vtssl.evaluation.gallery import standard_ranks
from vtssl.inference.stored_probe import StoredProbe
from vtssl.storage.runs import Run


@pytest.fixture(scope="module")
def evaluated(scenes, tmp_path_factory):
    """A run of ten steps, and one of none with the same seed."""
    folder = tmp_path_factory.mktemp("evaluated")
    runs = [vtssl.pretrain(tiny(scenes, folder / str(steps), {"train.steps": steps})) for steps in (10, 0)]
    return [(run, vtssl.evaluate(run, report=False)) for run in runs]


def test_the_start_is_what_a_run_of_no_steps_scores(evaluated):
    (_, trained), (_, untrained) = evaluated
    for name, key in [("retrieval", "mean_recall"), ("linear", "micro_roc_auc"), ("zero_shot", "top1")]:
        assert trained[name][f"start_{key}"] == untrained[name][key]
        change = trained[name][key] - untrained[name][key]
        assert trained[name][f"change_{key}_low"] <= change <= trained[name][f"change_{key}_high"]
    assert trained["linear"]["micro_roc_auc"] != trained["linear"]["start_micro_roc_auc"]


def test_compare_gives_the_intervals_that_evaluate_does(evaluated, command):
    (run, trained), (start, _) = evaluated
    rows = json.loads(command("compare", start, run, "--json").out)
    (cell,) = [row["runs"][1] for row in rows if (row["evaluation"], row["metric"]) == ("linear", "micro_roc_auc")]
    expected = [
        trained["linear"][key] for key in ("micro_roc_auc", "change_micro_roc_auc_low", "change_micro_roc_auc_high")
    ]
    assert [cell["value"], cell["low"], cell["high"]] == pytest.approx(expected, abs=1e-6)
    assert "paired 95% interval" in " ".join(command("compare", start, run).out.split())


def test_a_paired_interval_is_that_of_the_mean_difference():
    rng = np.random.default_rng(0)
    first = rng.random(400)
    second = first + 0.02 + 0.05 * rng.standard_normal(400)
    results = [bootstrap.with_intervals({"x": bootstrap.mean(values)}, 400) for values in (second, first)]
    gap, low, high = bootstrap.difference(*results, "x")
    margin = 1.96 * (second - first).std() / 20
    assert (low, high) == pytest.approx((gap - margin, gap + margin), abs=0.001)
    assert results[0]["x_low"] < results[1]["x_high"], "Intervals of their own would not tell the two apart."


@pytest.mark.parametrize("right", [40, 93, 120])
def test_one_more_right_image_is_no_clear_difference(right):
    better, worse = (
        bootstrap.with_intervals({"x": bootstrap.mean(np.arange(150) < count)}, 150) for count in (right + 1, right)
    )
    for result in (better, worse):
        result["x_resamples"] = result["x_resamples"].round(7)  # As a run stores them.
    assert bootstrap.difference(better, worse, "x")[1] == 0 == bootstrap.difference(worse, better, "x")[2]


def test_results_on_other_data_are_kept_and_compared_only_with_their_like(evaluated, own_scenes, command, tmp_path):
    (run, first), (start, _) = evaluated
    run = shutil.copytree(run, tmp_path / "run")
    other = tmp_path / "other.csv"
    images = sorted((own_scenes / "val2017").iterdir())[:9]
    other.write_text("image,caption\n" + "".join(f"{image},scene {n}\n" for n, image in enumerate(images)))
    assert vtssl.evaluate(run, {"data.val": other})["retrieval"]["images"] == 9
    assert [json.loads(file.read_text()) for file in Run(run).other_data.glob("*/retrieval.json")] == [
        first["retrieval"]
    ]
    assert 'id="other-data"' in (run / "report.html").read_text()
    assert (
        json.loads(command("compare", start, run, "--json").out)[0]["runs"][1]["value"]
        == first["retrieval"]["text_to_image_r1"]
    )
    compared = command("compare", run, start, "--json")
    assert {row["data"] for row in json.loads(compared.out)} == {first["retrieval"]["data"]}
    assert "--data.val" in compared.err
    vtssl.evaluate(run, report=False)
    assert [json.loads(file.read_text())["images"] for file in Run(run).other_data.glob("*/retrieval.json")] == [9]


def test_a_published_model_is_evaluated_and_compared_with_no_run(evaluated, aligned, scenes, command, tmp_path):
    assert command("evaluate", aligned("siglip"), "--data.root", scenes).code == 0
    (made,) = (tmp_path / "runs").iterdir()
    assert ((made / "report.html").exists(), (made / "model").exists()) == (True, False)
    rows = json.loads(command("compare", evaluated[0][0], aligned("siglip"), "--json").out)
    assert rows[0]["runs"][1]["value"] == Run(made).read_results()["retrieval"]["text_to_image_r1"]
    assert list((tmp_path / "runs").iterdir()) == [made]


def test_a_published_model_needs_no_training_set_and_takes_that_of_the_run(
    evaluated, aligned, scenes, command, tmp_path
):
    images = sorted((scenes / "val2017").iterdir())[:8]
    rows = "".join(f"{image},scene {n},{['ring', 'star'][n % 2]}\n" for n, image in enumerate(images))
    (tmp_path / "val.csv").write_text("image,caption,label\n" + rows)
    assert list(vtssl.evaluate(aligned("clip"), {"data.val": "val.csv"})) == ["retrieval", "zero_shot"]
    run = shutil.copytree(evaluated[0][0], tmp_path / "run")
    probe = Run(run).probe.read_bytes()
    done = command("compare", run, aligned("clip"), "--probe.label_share", 0.5, "--json")
    assert "linear" in {row["evaluation"] for row in json.loads(done.out)}
    assert "differ in label_share" in done.err, "The run's earlier result, with all labels, has no like."
    assert Run(run).probe.read_bytes() == probe


def test_the_stored_probe_makes_the_predictions_that_were_scored(drawings, tmp_path):
    run = vtssl.pretrain(tiny_views(drawings, tmp_path))
    data = {
        "data.train": drawings / "images_evaluation",
        "data.val": drawings / "images_evaluation",
        "data.allow_overlap": True,
        "probe.shots": None,
    }
    result, probe = vtssl.linear_eval(run, data | {"probe.penalty": 1.0}), StoredProbe.read(Run(run).probe)
    files = sorted((drawings / "images_evaluation").rglob("*.png"))
    best = (vtssl.load(run).encode_images(files).numpy() @ probe.weight.T + probe.bias).argmax(axis=1)
    right = [probe.classes[column] == file.parents[1].name for column, file in zip(best, files, strict=True)]
    assert np.mean(right) == pytest.approx(result["top1"]) != 1 / len(probe.classes)


def test_standard_recalls_keep_equal_captions_apart():
    images, texts = torch.eye(3), torch.tensor([[1.0, 0.5, 0], [0, 0, 1]])
    # The first two images have the same caption.
    ranks = standard_ranks(images, texts, torch.tensor([[0, 0], [1, 0], [2, 1]]))
    assert {way: found.tolist() for way, found in ranks.items()} == {
        "text_to_image": [0, 1, 0],
        "image_to_text": [0, 1, 0],
    }
