from dataclasses import replace

import pytest
from support import tiny

import vtssl
from vtssl.settings.layers import Layers
from vtssl.settings.plan import DataFacts, make_plan
from vtssl.storage.runs import Run


def stages(plan):
    return [(stage.name, stage.steps) for stage in plan.stages]


def test_fitting_heads_is_a_stage_with_settings_of_its_own():
    plan = make_plan(Layers.of(vtssl.Config.load("coco", {"train.batch_size": 100})), DataFacts(250, most_captions=5))
    assert stages(plan) == [("fit_heads", 3), ("train", 25)]
    fitting, training = (stage.config for stage in plan.stages)
    assert (fitting.data.captions_per_image, fitting.augment.flip, training) == (5, False, plan.config)
    assert plan.index_at(25) == 1
    assert stages(make_plan(Layers.of(vtssl.Config.load("coco-paper")), DataFacts(1280))) == [("train", 100)]


def test_each_layer_wins_over_those_beneath_it():
    usual = vtssl.Config.load("adapt").train.epochs
    layers = Layers.of(vtssl.Config.load("adapt", {"train.epochs": usual}))
    layers = replace(layers, model={"train.lr": 0.5, "train.batch_size": 64, "train.epochs": 1})
    plan = make_plan(layers, DataFacts(160_000))
    assert (plan.config.train.lr, plan.config.train.batch_size, plan.config.train.epochs) == (0.5, 256, usual)
    set_by = plan.layers.set_by()
    assert [set_by.get(f"train.{name}") for name in ("warmup", "lr", "batch_size", "epochs")] == [
        None,
        "model",
        "data",
        "user",
    ]
    assert plan == make_plan(layers, DataFacts(160_000)) and not layers.data


@pytest.mark.parametrize(
    "copy", [lambda c: replace(c, seed=1), vtssl.Config.resolved, lambda c: c.changed({"seed": 1})]
)
def test_a_copy_of_a_config_remembers_what_the_user_typed(copy):
    usual = vtssl.Config.load("adapt").train.batch_size
    config = copy(vtssl.Config.load("adapt", {"train.batch_size": usual}))
    assert make_plan(Layers.of(config), DataFacts(1000)).config.train.batch_size == usual
    assert make_plan(Layers.of(vtssl.Config.load("adapt")), DataFacts(1000)).config.train.batch_size < usual


def test_a_config_that_lacks_its_presets_options_does_not_get_them_back():
    config = vtssl.Config.load("demo")
    assert config.text.options
    assert Layers.of(replace(config, text=replace(config.text, options={}))).config().text.options == {}


def test_a_run_records_its_stages_and_who_set_what(scenes, tmp_path):
    launch = Run(vtssl.pretrain(tiny(scenes, tmp_path, {"head.start": "fitted", "head.kind": "linear"}))).read_launch()
    own = {"data.captions_per_image": 3, "augment.flip": False}
    assert launch.stages == [{"name": "fit_heads", "steps": 5, "settings": own}, {"name": "train", "steps": 4}]
    assert (launch.set_by["head.start"], "train.lr" in launch.set_by) == ("user", False)
