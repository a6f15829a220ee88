"""A mistyped Python call raises a vtssl.Error with the nearest name."""

import json
import pickle
from dataclasses import replace

import pytest
import yaml

import vtssl

CONFIG = vtssl.Config.load("demo")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: vtssl.pretrian, "Did you mean pretrain?"),
        (lambda run: vtssl.pretrain("coco"), r"takes a Config, such as vtssl\.Config\.load"),
        (lambda run: vtssl.Config.load({"seed": 1}), "a preset or a file first"),
        (lambda run: vtssl.Config.load("coco", ["seed", 1]), "Settings go in a dictionary"),
        (lambda run: vtssl.Config.load("coco-frozn"), "Did you mean coco-frozen?"),
        (lambda run: vtssl.Config.load("coco", overides={}), "Did you mean overrides?"),
        (lambda run: replace(CONFIG, data=replace(CONFIG.data, pairs="captions")), "Did you mean caption?"),
        (lambda run: replace(CONFIG, head=replace(CONFIG.head, kind="mpl")), "Did you mean mlp?"),
        (lambda run: vtssl.evaluate(CONFIG), "the path of its folder"),
        (lambda run: vtssl.evaluate(run, {"probe.penalti": 1}), r"Did you mean probe\.penalty?"),
        (lambda run: vtssl.evaluate(run, report=False)["retreival"], "Did you mean retrieval?"),
        (lambda run: vtssl.linear_eval(run)["roc_auc"], "Did you mean micro_roc_auc?"),
        (lambda run: vtssl.load(run).encode_image([]), "Did you mean encode_images?"),
        (lambda run: vtssl.load(run).encode_texts([], project=True), "Did you mean projected?"),
        (lambda run: vtssl.load(run).tower("texts"), "Did you mean text?"),
    ],
)
def test_the_error_names_what_was_meant(call, message, own_run):
    with pytest.raises(vtssl.Error, match=message):
        call(own_run)


def test_results_and_models_still_behave_as_python_expects(own_run):
    results = vtssl.evaluate(own_run, report=False)
    with pytest.raises(KeyError):
        results["absent"]
    assert (results.get("absent"), hasattr(vtssl, "absent"), hasattr(vtssl.load(own_run), "absent")) == (
        None,
        False,
        False,
    )
    assert yaml.safe_load(yaml.safe_dump(results)) == json.loads(json.dumps(results)) == results
    assert type(pickle.loads(pickle.dumps(results))["linear"]) is dict


def test_a_mistyped_setting_attribute_gets_the_nearest_name():
    with pytest.raises(vtssl.Error, match="Did you mean epochs"):
        _ = vtssl.Config().train.epoch
    with pytest.raises(vtssl.Error, match="Did you mean train"):
        _ = vtssl.Config().trian
