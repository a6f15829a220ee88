"""What `train.minutes` chooses, from made-up prices that are near those of SigLIP on two cores."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vtssl
from vtssl.settings.costs import Costs, Prices
from vtssl.settings.layers import Layers
from vtssl.settings.plan import DataFacts, Stage, make_plan
from vtssl.settings.schedule import Schedule

SIGLIP = Prices(0.07, 0.027, 0.03, 0.3, 0.025, 3, 3e5, 1e5, 8e8, 1.4e8, 1e7, 2e9, blocks=12, smaller_size=160)
UNCACHED = SIGLIP._replace(image=0, image_bytes=0, forward=0.08, row=0.2, smaller_size=None)


def costs_of(images=8000, preset="adapt", prices=SIGLIP, settings=None, **facts):
    data = DataFacts(images, mean_captions=5, most_captions=5, side=132, val_examples=images // 8)._replace(**facts)
    plan = make_plan(Layers.of(vtssl.Config.load(preset, settings or {})), data)

    def texts(split, count, captions):
        return int((count or data.val_examples) * (captions or 5) ** 0.3)

    return Costs(plan, prices, texts)


def outline(stages):
    return [stage.blocks if stage.trains else stage.name for stage in stages]


@pytest.mark.parametrize(
    ("minutes", "expected", "size", "has_all"),
    [
        (2, ["fit_text_head", 0], 160, False),
        (10, ["fit_text_head", 0], 160, False),
        (35, ["fit_text_head", 0, 3], 160, True),
        (600, ["fit_text_head", 0, 3, 6, 12], 224, True),
    ],
)
def test_more_time_buys_more_images_then_blocks_then_pixels(minutes, expected, size, has_all):
    stages = Schedule(costs_of(), 60 * minutes).stages()
    assert outline(stages)[: len(expected)] == expected
    assert {stage.config.data.image_size for stage in stages} == {size}
    assert (stages[len(expected) - 1].images is None) == has_all


def test_coco_leaves_out_the_last_blocks_and_not_the_whole_towers_when_time_is_short():
    costs = costs_of(preset="coco", prices=UNCACHED)
    assert outline(Schedule(costs, 3600).stages()) == ["fit_heads", math.inf]
    assert outline(Schedule(costs, 10 * 3600).stages())[:3] == ["fit_heads", 3, math.inf]


@given(
    st.sampled_from([("adapt", SIGLIP), ("adapt-small", SIGLIP), ("coco", UNCACHED), ("coco-paper", UNCACHED)]),
    st.sampled_from([300, 2000, 50_000]),
    st.floats(30, 30_000),
)
def test_a_schedule_fits_its_time_and_its_data(kind, images, seconds):
    costs = costs_of(images, *kind)
    schedule = Schedule(costs, seconds)
    stages = schedule.stages()
    assert bool(stages) == (schedule.least_seconds() <= seconds)
    assert sum(costs.seconds(stages)) <= seconds
    for stage in stages:
        assert stage.steps > 0
        assert stage.config.train.batch_size <= (stage.images or images) <= images
        assert Stage.restored(stage.stored(costs.plan.config), costs.plan.config) == stage


@pytest.mark.parametrize("minutes", [2, 5, 10, 20, 30, 60])
def test_a_short_budget_is_used_up(minutes):
    costs = costs_of()
    assert sum(costs.seconds(Schedule(costs, 60 * minutes).stages())) > 0.9 * 60 * minutes


def test_images_with_detail_to_lose_keep_the_models_resolution():
    assert {stage.config.data.image_size for stage in Schedule(costs_of(side=200), 300).stages()} == {224}


def test_what_the_user_set_is_not_chosen_again():
    mine = {"data.image_size": 224, "image.trainable_blocks": 3, "train.epochs": 3}
    short, long = (Schedule(costs_of(settings=mine), seconds).stages() for seconds in (200, 1e5))
    assert {stage.config.data.image_size for stage in short} == {224}
    assert [(own.name, own.steps) for own in long] == [(own.name, own.steps) for own in costs_of().plan.stages]


def test_a_preset_with_fixed_epochs_gets_the_steps_that_fit_and_the_rest_later():
    costs = costs_of(preset="coco-paper", prices=UNCACHED)
    (first,) = Schedule(costs, 3600).stages()
    (rest,) = Schedule(costs, 1e6, (first,)).stages()
    assert (first.images, first.steps + rest.steps) == (None, costs.plan.steps)
    assert Schedule(costs, 1e6, (first, rest)).stages() == []


def test_more_minutes_go_to_more_images_at_the_same_size():
    done = Schedule(costs_of(), 120).stages()
    more = Schedule(costs_of(), 400, tuple(done)).stages(has_paid=False)
    assert more[0].images > 2 * done[-1].images
    assert more[0].config.data.image_size == done[-1].config.data.image_size


def test_no_stage_is_planned_twice_for_nothing():
    assert outline(Schedule(costs_of(settings={"train.steps": 0}), 600).stages()) == [3]
    for costs, images, seconds in ((costs_of(50_000), 10_000, 2000), (costs_of(), 7900, 700)):
        done = tuple(stage._replace(images=images) for stage in costs.plan.stages[:2])
        assert outline(Schedule(costs, seconds, done).stages(has_paid=False)) == [3]


def test_more_blocks_follow_only_a_stage_that_paid():
    costs = costs_of()
    schedule = Schedule(costs, 1e5, costs.plan.stages)
    assert (outline(schedule.stages(has_paid=True))[0], schedule.stages(has_paid=False)) == (6, [])


@pytest.mark.parametrize(("val", "expected"), [(48, ["fit_classifier"]), (800, ["fit_classifier", 3])])
def test_blocks_train_on_classes_only_if_validation_could_tell(val, expected):
    assert outline(costs_of(classes=30, val_examples=val).plan.stages) == expected
