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


def coco_plan(images, settings=None):
    facts = DataFacts(images, mean_captions=5, most_captions=7, val_examples=5000)
    return make_plan(Layers.of(vtssl.Config.load("coco", settings or {})), facts)


def depths(plan):
    own = (stage.config for stage in plan.stages if stage.trains)
    return [(c.image.trainable_blocks, c.text.trainable_blocks, c.augment.is_random) for c in own]


def test_all_of_coco_ends_with_the_papers_objective_on_whole_towers():
    plan = coco_plan(118_287)
    assert stages(plan) == [("fit_heads", 782), ("train", 235), ("train", 9242)]
    assert depths(plan) == [(3, 4, False), (None, None, True)]
    last = plan.stages[-1].config
    assert (last.weights, last.objective.bound, last.train.batch_size) == (
        {"contrastive": 1, "inverse": 0.1},
        "cpc",
        128,
    )
    resumed = make_plan(replace(plan.layers, preset=plan.layers.beneath_user(), data={}), plan.data, is_new=False)
    assert resumed.stages == plan.stages


@pytest.mark.parametrize(
    ("images", "settings", "expected"),
    [
        (999, {}, [(3, 4, False)]),
        (1000, {}, [(3, 4, False), (None, None, True)]),
        (999, {"image.trainable_blocks": None}, [(None, 4, True)]),
        (1000, {"image.trainable_blocks": 1}, [(1, 4, True)]),
        (1000, {"augment.flip": True}, [(3, 4, True), (None, None, True)]),
        (1000, {"train.steps": 7}, [(None, None, True)]),
        (1000, {"text.lora_rank": 4}, [(3, 4, True)]),
    ],
)
def test_coco_goes_as_deep_as_the_data_supports_and_the_user_allows(images, settings, expected):
    assert depths(coco_plan(images, settings)) == expected


@pytest.mark.parametrize("images", [500, 5000])
def test_an_image_tower_from_scratch_keeps_its_augmentation_and_learns_its_statistics(images):
    config = coco_plan(images, {"image.pretrained": False}).config
    assert (config.augment.is_random, config.image.frozen_batch_norm) == (True, False)
    assert coco_plan(images).config.image.frozen_batch_norm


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
