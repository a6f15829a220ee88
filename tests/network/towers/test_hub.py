"""Models by their hub names: revisions, and loading without the hub."""

import shutil
import time

import pytest
import safetensors.torch
import timm
import torch
from published import TEXTS, pictures, shaken
from stand_in_hub import stand_in_hub
from support import edit_json, one_tower, tiny
from text_models import BERT, CAPTIONS, save_text_model

import vtssl
from vtssl.network.published import from_transformers
from vtssl.network.starting import starting_model
from vtssl.network.towers.base import tower_type
from vtssl.network.towers.hub import pinned
from vtssl.settings.sections import Data, Image, Text


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hub-cache") as server:
        yield server


def retrained(folder, copy):
    """A copy of a model with other weights."""
    for file in shutil.copytree(folder, copy).glob("*.safetensors"):
        weights = safetensors.torch.load_file(file)
        changed = {name: 1.5 * values if values.is_floating_point() else values for name, values in weights.items()}
        safetensors.torch.save_file(changed, file)
    return copy


def image_tower(name):
    config = vtssl.Config(data=Data(image_size=32), image=Image(str(name)))
    return tower_type("image", config).build(config, ())


def text_tower(name):
    config = vtssl.Config(text=Text(name=str(name)))
    return tower_type("text", config).build(config, ())


def decoder(name):
    changes = {"objective.forward": 1.0, "decoder.name": str(name)}
    network = starting_model(tiny(None, "unused", changes).resolved(), CAPTIONS).caption_decoder.network
    return network.transformer.wte


def language_model(name):
    own = {"text.pretrained": True, "text.vocabulary_size": None, "text.options": dict.fromkeys(BERT)}
    return starting_model(one_tower("mlm", None, "unused", own | {"text.name": str(name)}).resolved(), CAPTIONS)


def same(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def save_timm(folder):
    timm.models.save_for_hf(shaken(timm.create_model("test_resnet")), folder, safe_serialization=True)


def save_sentence_model(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    save_text_model(folder, "bert")
    modules = [Transformer(str(folder)), Pooling(16, "cls"), Dense(16, 6)]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)


CASES = {
    "siglip": ("org/model", vtssl.load),
    "open_clip": ("hf-hub:org/model", vtssl.load),
    "dinov2": ("org/model", image_tower),
    "timm": ("org/model", image_tower),
    "timm's own": ("test_resnet.r160_in1k", image_tower),
    "bert": ("no-owner", language_model),
    "sentence": ("org/model", text_tower),
    "gpt2": ("org/model", decoder),
}


@pytest.mark.parametrize("kind", CASES)
def test_a_pinned_name_keeps_its_weights_when_the_repository_changes_or_goes(
    kind, hub, aligned, vision_model, tmp_path
):
    (name, build), old = CASES[kind], tmp_path / "old"
    if kind in ("bert", "gpt2"):
        save_text_model(old, kind)
    elif kind == "sentence" or "timm" in kind:
        (save_sentence_model if kind == "sentence" else save_timm)(old)
    else:
        old = (vision_model if kind == "dinov2" else aligned)(kind)
    new = retrained(old, tmp_path / "new")
    repository = f"timm/{name}" if kind == "timm's own" else name.removeprefix("hf-hub:")
    commit = hub.publish(repository, old)
    assert same(first := build(name), build(old))
    hub.requests.clear()
    assert (pin := pinned(name)) == f"{name}@{commit}"
    assert not hub.requests

    hub.publish(repository, old, "v1")
    newer = hub.publish(repository, new)
    assert same(build(name), first)
    hub.new_process()
    assert same(build(name), build(new))
    assert not same(build(name), first)
    assert same(build(f"{name}@v1"), first)
    assert (pinned(name), pinned(f"{name}@v1")) == (f"{name}@{newer}", pin)

    for state in ("gone", "down"):
        hub.new_process()
        hub.repositories, hub.state = {}, "up" if state == "gone" else state
        assert same(build(pin), first)
        assert same(build(f"{name}@v1"), first)
        assert same(build(name), build(new))
        assert pinned(pin) == pin
        assert len(hub.requests) == 3


def test_a_hub_that_never_answers_is_not_waited_for(hub, aligned):
    hub.publish("org/model", aligned("clip"))
    expected = vtssl.load("org/model").similarity(pictures(), TEXTS)
    hub.new_process()
    hub.state, start = "silent", time.monotonic()
    assert vtssl.load("org/model").similarity(pictures(), TEXTS).equal(expected)
    assert (len(hub.requests), time.monotonic() - start < 20) == (1, True)


def test_a_commit_in_the_middle_of_a_load_is_not_mixed_in(hub, aligned, tmp_path, monkeypatch):
    def pretrained(*arguments, load=from_transformers.pretrained):
        hub.publish("org/model", retrained(aligned("clip"), tmp_path / "new"))
        return load(*arguments)

    hub.publish("org/model", aligned("clip"))
    expected = vtssl.load(aligned("clip"))
    monkeypatch.setattr(from_transformers, "pretrained", pretrained)
    assert same(vtssl.load("org/model"), expected)


@pytest.mark.parametrize("kind", ["clip", "open_clip"])
def test_a_mirror_that_gives_no_reason_for_a_missing_file_will_do(kind, hub, aligned):
    hub.is_mirror, commit = True, hub.publish("org/model", aligned(kind))
    assert same(vtssl.load("org/model"), vtssl.load(aligned(kind)))
    assert pinned("org/model") == f"org/model@{commit}"
    # The cache then has no note of which files are missing, and nothing may ask for them again.
    hub.new_process()
    hub.state = "down"
    assert same(vtssl.load("org/model"), vtssl.load(aligned(kind)))
    assert len(hub.requests) == 1


def test_timm_weights_that_timm_cached_load_without_the_hub(hub, tmp_path):
    (tmp_path / "model").mkdir()
    torch.save(shaken(timm.create_model("test_resnet")).state_dict(), tmp_path / "model/pytorch_model.bin")
    hub.publish("timm/test_resnet.r160_in1k", tmp_path / "model")
    theirs = timm.create_model("test_resnet.r160_in1k", pretrained=True, num_classes=0)
    hub.new_process()
    hub.state = "down"
    assert same(image_tower("test_resnet.r160_in1k").backbone, theirs)
    assert len(hub.requests) == 1


def test_a_revision_is_no_part_of_an_image_towers_identity(hub, vision_model, tmp_path):
    save_timm(tmp_path / "timm")
    hub.publish("org/model", vision_model("vit"))
    hub.publish("timm/test_resnet.r160_in1k", tmp_path / "timm")
    for name in ("org/model", "test_resnet.r160_in1k"):
        assert image_tower(name).identity() == image_tower(pinned(name)).identity()
    assert image_tower("org/model@main").description["transformers"]["_name_or_path"] == "org/model"


def test_names_that_are_not_the_hubs_stay_as_they_are(hub, aligned, trained, tmp_path):
    folder = shutil.copytree(aligned("clip"), tmp_path / "mine@v2")
    for name in (folder, trained):
        vtssl.load(name)
    names = [str(folder), str(trained), "conv4", "resnet10t", "org/never-loaded"]
    assert (list(map(pinned, names)), hub.requests) == (names, [])


def test_what_cannot_be_had_is_named(hub, aligned):
    hub.publish("org/model", aligned("clip"))
    for build in (vtssl.load, image_tower, text_tower):
        with pytest.raises(vtssl.Error, match="org/model@v9, which names a revision that"):
            build("org/model@v9")
    hub.state = "down"
    with pytest.raises(vtssl.Error, match=r"needs timm/resnet18\.a1_in1k@v1, which is not on this machine"):
        image_tower("resnet18.a1_in1k@v1")


@pytest.mark.parametrize(("saved", "size"), [({}, 32), ({"dynamic_img_size": True}, None)])
def test_a_timm_folder_is_built_for_the_image_size_only_if_that_is_fixed(saved, size, tmp_path):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    edit_json(tmp_path / "config.json", lambda config: config.update(model_args=saved))
    edit_json(tmp_path / "config.json", lambda config: config["pretrained_cfg"].update(fixed_input_size=True))
    assert timm.create_model(f"local-dir:{tmp_path}").pretrained_cfg["fixed_input_size"] == bool(size)
    assert image_tower(tmp_path).description["options"].get("img_size") == size
