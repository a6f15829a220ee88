import pytest
import torch
from published import ALIGNED, TEXTS, by_its_library, pictures
from support import assert_same_weights, column, tiny
from torch.testing import assert_close

import vtssl
from vtssl.storage.runs import Run


def close(found, expected):
    assert_close(found, expected, atol=1e-4, rtol=0)


def from_init(init, scenes, out, changes=None):
    settings = {"init": init, "data.root": scenes, "out": out, "train.batch_size": 8, "data.workers": 0}
    return vtssl.Config.load("coco", settings | {"train.keep": "last", "train.steps": 2} | (changes or {}))


@pytest.mark.parametrize("kind", ALIGNED)
def test_a_published_model_computes_what_its_library_does_before_and_at_step_0(kind, aligned, scenes, tmp_path):
    x, s, logits = by_its_library(aligned(kind), pictures(), TEXTS)
    run = vtssl.pretrain(from_init(aligned(kind), scenes, tmp_path))
    for model in (vtssl.load(aligned(kind)), vtssl.load(run / "untrained")):
        close(model.encode_images(pictures(), projected=True), x)
        close(model.encode_texts(TEXTS, projected=True), s)
        close(model.similarity(pictures(), TEXTS, logits=True), logits)
        close(model.similarity(pictures(), TEXTS), x @ s.T)
    assert not torch.equal(vtssl.load(run).similarity(pictures(), TEXTS), model.similarity(pictures(), TEXTS))
    assert Run(run).read_config().objective.bound == ("sigmoid" if "siglip" in kind else "cpc")


def test_the_features_are_those_before_the_projection(aligned):
    model = vtssl.load(aligned("clip"))
    assert (model.encode_images(pictures()).shape, model.encode_texts(TEXTS).shape) == ((4, 16), (3, 24))
    assert (model.encode_texts([]).shape, model.encode_texts([], projected=True).shape) == ((0, 24), (0, 12))


@pytest.mark.parametrize("head", [{}, {"head.kind": "mlp", "head.shared": False, "objective.bound": "sigmoid"}])
def test_a_run_goes_on_from_another_with_its_heads_whatever_the_preset(head, scenes, tmp_path):
    first = vtssl.pretrain(tiny(scenes, tmp_path / "first", head))
    second = vtssl.pretrain(from_init(first, scenes, tmp_path / "second"))
    assert_same_weights(first, second / "untrained")
    close(*(vtssl.load(run).similarity(pictures(), TEXTS, logits=True) for run in (first, second / "untrained")))


def test_repeating_the_command_extends_the_run_after_its_start_is_gone(own_run, scenes, tmp_path):
    constant = {"train.schedule": "constant", "train.warmup": 0}
    whole = vtssl.pretrain(from_init(own_run, scenes, tmp_path / "whole", constant | {"train.steps": 3}))
    vtssl.pretrain(from_init(own_run, scenes, tmp_path / "parts", constant))
    own_run.rename(tmp_path / "moved")
    parts = vtssl.pretrain(from_init(own_run, scenes, tmp_path / "parts", constant | {"train.steps": 3}))
    assert column(parts, "loss") == column(whole, "loss")


def test_the_users_own_settings_win_over_what_the_model_implies(aligned, scenes, tmp_path):
    own = {"objective.bound": "cpc", "objective.temperature": 0.07, "data.image_size": 48, "train.lr": 1e-3}
    run = vtssl.pretrain(from_init(aligned("siglip"), scenes, tmp_path, own))
    assert own.items() <= Run(run).read_config().flat().items()
    start = vtssl.load(run / "untrained")
    assert (start.log_temperature.exp().item(), start.preprocess(pictures()).shape[-1]) == (pytest.approx(0.07), 48)


@pytest.mark.parametrize("change", [{"head.dim": 3}, {"image.name": "resnet18"}, {"text.pretrained": False}])
def test_a_setting_that_contradicts_the_model_is_refused(change, aligned, scenes, tmp_path):
    with pytest.raises(vtssl.Error, match=f"{min(change)} is .* but init takes"):
        vtssl.pretrain(from_init(aligned("clip"), scenes, tmp_path, change))


def test_a_classifier_starts_from_one_half_and_goes_on_with_its_layer(aligned, scenes, tmp_path):
    settings = {"data.root": scenes, "train.batch_size": 8, "train.steps": 2, "data.workers": 0}
    first = vtssl.pretrain(vtssl.Config.load("finetune", settings | {"init": aligned("clip"), "out": tmp_path / "a"}))
    close(*(vtssl.load(name).encode_images(pictures()) for name in (first / "untrained", aligned("clip"))))
    second = vtssl.pretrain(vtssl.Config.load("finetune", settings | {"init": first, "out": tmp_path / "b"}))
    assert_same_weights(first, second / "untrained")
    with pytest.raises(vtssl.Error, match=r"no text tower\. Give it as --image\.name"):
        vtssl.pretrain(from_init(first, scenes, tmp_path / "c"))


def test_a_single_tower_is_not_taken_for_an_aligned_model(vision_model):
    with pytest.raises(vtssl.Error, match=r"not a CLIP.*--image\.name"):
        vtssl.load(vision_model("vit"))
