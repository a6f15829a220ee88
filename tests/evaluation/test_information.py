import csv
import json

import numpy as np
import pytest
import torch
import yaml
from launching import PRETRAIN, run_ranks
from support import TINY, assert_same_weights, column, draw_characters, settings_file, tiny, tiny_views

import vtssl
from vtssl.data.scenes import draw_scenes, read_parts
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.information import InformationEstimator, encode_pairs, word_counts
from vtssl.formats.files import read_rows
from vtssl.network.starting import starting_model
from vtssl.runtime.distributed import ALONE

# Two steps an epoch, and everything that draws is on.
FOUR_EPOCHS = {"train.steps": 8, "text.dropout": 0.2, "augment.min_crop": 0.6}


@pytest.fixture(scope="module")
def more_scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("more") / "scenes"
    draw_scenes(root, train=32, val=150)
    return root


@pytest.fixture(scope="module")
def more_drawings(tmp_path_factory):
    root = tmp_path_factory.mktemp("more_drawings")
    draw_characters(root / "images_background", range(8))
    draw_characters(root / "images_evaluation", range(8, 24))
    return root


@pytest.mark.slow
def test_the_command_prints_stores_and_reports_its_figures(command, own_run, more_scenes):
    assert "and there are 24" in command("information", own_run).err
    done = command("information", own_run, "--data.root", more_scenes)
    result = json.loads((own_run / "eval/information.json").read_text())
    # Scenes are numbered through both splits, so the run has trained on the first 40 of these.
    assert (result["images"], result["left_out"]) == (110, 40)
    assert (result["i_z_s_bound"], result["h_z_given_t_bound"]) == ("lower", "upper")
    data = tiny(more_scenes, "unused").data
    records = Splits(data).val.select(np.arange(150) >= 40)
    z = vtssl.load(own_run).encode_images(str(record.image) for record in records)
    left = vtssl.information.conditional_entropy(read_parts(data, records)["colours"], z)
    assert result["readable/colours"] == pytest.approx(1 - left.unexplained, abs=1e-3)
    vtssl.evaluate(own_run)
    for shown in (done.out, (own_run / "report.html").read_text()):
        assert f"at least {result['i_z_t']:.2f} nats" in shown
        assert f"at most {result['unexplained_by_s']:.0%}" in shown


@pytest.mark.slow
def test_tracking_changes_no_bit_and_an_extended_run_has_each_point_once(command, more_scenes, tmp_path):
    constant = FOUR_EPOCHS | {"train.schedule": "constant", "train.warmup": 0}
    plain = vtssl.pretrain(tiny(more_scenes, tmp_path / "plain", constant))
    for steps in (6, 8):
        run = vtssl.pretrain(tiny(more_scenes, "run", constant | {"information.every": 3, "train.steps": steps}))
    assert_same_weights(run, plain)
    assert column(run, "loss") == column(plain, "loss")
    tracked = read_rows(run / "information.jsonl")
    assert [row.pop("epoch") for row in tracked] == [0, 3, 4]
    assert command("information", plain).code == command("report", run).code == 0
    asked = json.loads((plain / "eval/information.json").read_text())
    origin = ("weights", "rows", "left_out", "groups", "validated_on")
    assert {key: value for key, value in asked.items() if key not in origin} == tracked[-1]
    assert (run / "report.html").read_text().count('by epoch"') == 9


@pytest.mark.slow
def test_a_measurement_that_a_crash_cut_is_taken_on_resuming(more_drawings, tmp_path):
    config, measure = tiny_views(more_drawings, tmp_path, {"information.every": 4}), InformationEstimator.__call__
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            InformationEstimator, "__call__", lambda *given: 1 / 0 if column(tmp_path, "step") else measure(*given)
        )
        vtssl.pretrain(config)
    assert [row["step"] for row in read_rows(vtssl.pretrain(config) / "information.jsonl")] == [0, 4]


@pytest.mark.slow
def test_two_processes_track_the_model_that_they_save(more_drawings, tmp_path, command):
    config = tiny_views(more_drawings, tmp_path / "run", {"information.every": 9, "information.images": 101})
    run_ranks(2, PRETRAIN, "--config", settings_file(config, tmp_path / "tiny.yaml"))
    assert command("information", "run").code == 0
    alone, (_, last) = (
        json.loads((tmp_path / "run/eval/information.json").read_text()),
        read_rows(tmp_path / "run/information.jsonl"),
    )
    assert last["images"] == 101
    for key in ("effective_rank", "spread"):
        assert last[key] == pytest.approx(alone[key], rel=1e-3)


def test_tracking_with_too_few_pairs_is_refused_before_training(scenes, tmp_path):
    with pytest.raises(vtssl.Error, match="100 validation pairs or more"):
        vtssl.pretrain(tiny(scenes, tmp_path / "run", {"information.every": 1}))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("pairs", "shift"), [("same_class", -1), ("same_drawing", 0)])
def test_the_signal_is_the_pixels_of_the_partner_whatever_the_weights(more_drawings, pairs, shift):
    still = {"data.pairs": pairs, "augment.min_crop": 1, "augment.stretch": 1, "views.rotation": 0, "views.shift": 0}
    config = tiny_views(more_drawings, "unused", still | {"views.source_size": 14})
    model, records = starting_model(config, []), Splits(config.data, config.task.needs).val
    features, s = encode_pairs(model, config, records, ALONE)
    files = [str(records.image(row)) for row in range(7)]
    torch.testing.assert_close(features.z[:7], model.encode_images(files))
    torch.testing.assert_close(s[:7], model.preprocess(files).flatten(1).roll(shift, dims=0))


def test_words_are_counted_in_any_script():
    assert word_counts(["A dog, a cat", "a 犬猫", "?"]).tolist() == [[2, 1, 1, 0, 0], [1, 0, 0, 1, 1], [0] * 5]
    assert word_counts(["बिल्ली कुत्ता। बिल्ली"]).tolist() == [[2, 1]]


def test_a_collapsed_tower_is_warned_of(more_drawings, caplog):
    config = tiny_views(more_drawings, "unused")
    model = starting_model(config, [])
    torch.nn.init.zeros_(model.image_tower.backbone.linear.weight)
    result = InformationEstimator(config, Splits(config.data, config.task.needs).val, ALONE)(model)
    assert (result["collapsed"], result["unexplained_by_s"], "Z has collapsed" in caplog.text) == (True, 1, True)
    assert result["i_z_t"] < 0.05


def test_the_parts_of_a_scene_are_its_own(scenes):
    data = tiny(scenes, "unused").data
    records = Splits(data, labels=True).val
    parts = read_parts(data, records)
    assert (parts["shapes"] == records.label_matrix(records.classes)).all()
    assert parts["colours"][:, 0].tolist() == ["a red" in record.captions[0] for record in records]
    assert (parts["positions"].sum(axis=1) == records.label_counts()).all()


@pytest.mark.slow
def test_a_sweep_draws_the_parts_in_one_plot(command, more_scenes, tmp_path):
    parts = ["information.readable/shapes", "information.readable/background"]
    content = {"settings": TINY | {"preset": "demo", "data.root": str(more_scenes)}, "measure": parts}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(content | {"grid": {"objective.inverse": [0.1]}}))
    assert command("sweep", "mine.yaml", "--out", "out").code == 0
    (row,) = csv.DictReader((tmp_path / "out/results.csv").read_text().splitlines())
    assert float(row[parts[0]]) < float(row[parts[1]])
    (plot,) = (tmp_path / "out/plots").iterdir()
    assert ">shapes<" in plot.read_text() and ">background<" in plot.read_text()
