"""Training only the last blocks of any tower, from its trunk's cached output or through adapters."""

import pytest
import torch
from published import ALIGNED, pictures, shaken
from support import TINY
from text_models import ARCHITECTURES, CAPTIONS

import vtssl
from vtssl.data.images.decoding import StoredImage
from vtssl.network.cached import CachedTower, cacheable_trunk
from vtssl.network.starting import starting_model
from vtssl.network.towers.adapters import adapter_weights, merged
from vtssl.network.towers.patch_dropout import PatchDropout
from vtssl.training.module import TrainingModule

_THREE = {"num_hidden_layers": 3, "n_layers": 3, "n_layer": 3, "num_layers": 3}
TEXT = {name: {key: _THREE.get(key, n) for key, n in options.items()} for name, options in ARCHITECTURES.items()}
# Each with its number of blocks.
IMAGE = {
    "resnet10t": (TINY["image.options"], 4),
    "convnext_atto": ({"dims": [8, 8, 16, 16], "depths": [1, 2, 1, 1]}, 5),
    "vit_tiny_patch16_224": ({"embed_dim": 12, "depth": 3}, 3),
    "regnety_002": ({}, 13),
    "mobilenetv3_small_050": ({}, 11),
}


def built(image="resnet10t", text="bert", changes=None):
    settings = {"image.name": image, "image.pretrained": False, "image.options": IMAGE[image][0], "data.image_size": 32}
    settings |= {"text.name": text, "text.pretrained": False, "text.options": TEXT[text], "text.vocabulary_size": 400}
    config = vtssl.Config.load("coco-paper", settings | {"text.dropout": 0.0} | (changes or {}))
    return shaken(starting_model(config, CAPTIONS))


def cached_part(model, side, folder, gigabytes):
    tower = model.tower(side)
    count = len(tower.blocks.modules) - tower.trunk.depth if tower.trunk else None
    config = vtssl.Config.load("coco-paper", {"data.cache_gigabytes": gigabytes, f"{side}.trainable_blocks": count})
    return (trunk := cacheable_trunk(model, side, config)) and CachedTower(model, side, trunk, folder, config)


def both_inputs(model, side, cached, tmp_path):
    if side == "text":
        return model.text_tower.tokenizer(CAPTIONS), cached([cached.cache.text(text) for text in CAPTIONS])
    resize, held = model.image_tower.resize, []
    for number, picture in enumerate(pictures()):
        picture.save(file := tmp_path / f"{number}.png")
        held.append(StoredImage(file.name, str(tmp_path)))
    entries = [cached.cache.image(image, 0, resize.whole) for image in held]
    return torch.stack([resize.whole(image) for image in held]), cached(entries)


def assert_cache_changes_nothing(model, side, count, tmp_path):
    tower = model.train().tower(side)
    tower.train_only(count)
    cached = cached_part(model, side, tmp_path, 1)
    both_inputs(model, side, cached, tmp_path)
    computed, trained, found = cached.computed, [p for p in tower.parameters() if p.requires_grad], []
    for inputs in both_inputs(model, side, cached, tmp_path):
        z = tower.features(inputs)
        gradients = torch.autograd.grad(z.sin().sum(), trained, allow_unused=True) if z.requires_grad else []
        found.append([z, *(gradient for gradient in gradients if gradient is not None)])
    assert cached.computed == computed > 0
    assert len(found[0]) > 1 or not count
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", IMAGE)
def test_an_image_trunk_from_the_cache_gives_the_same_features_and_gradients(name, tmp_path):
    model = built(image=name)
    assert len(model.image_tower.blocks.modules) == IMAGE[name][1]
    assert_cache_changes_nothing(model, "image", 2, tmp_path)


@pytest.mark.parametrize("name", [name for name in TEXT if name != "t5"])
def test_a_text_trunk_does(name, tmp_path):
    model = built(text=name)
    assert len(model.text_tower.blocks.modules) == 3
    assert_cache_changes_nothing(model, "text", 1, tmp_path)


@pytest.mark.parametrize("side", ["image", "text"])
@pytest.mark.parametrize("kind", ALIGNED)
def test_the_trunks_of_published_models_do(kind, side, aligned, tmp_path):
    model = vtssl.load(aligned(kind))
    if (kind, side) == ("siglip2", "image"):  # Its mask comes from the pixels.
        model.image_tower.train_only(0)
        assert cached_part(model, side, tmp_path, 1) is None
    else:
        assert_cache_changes_nothing(model, side, 0, tmp_path)


def test_blocks_that_share_more_than_their_states_are_recomputed(tmp_path, caplog):
    caplog.set_level("INFO")
    model = built(text="t5")
    model.text_tower.train_only(1)
    assert model.text_tower.trunk.depth == 2
    assert cached_part(model, "text", tmp_path, 1) is None
    assert "are not cached" in caplog.text


def test_splitting_a_tower_and_running_its_top_leave_the_tower_as_it_is():
    tower, ran = built().eval().image_tower, []
    first, pixels = tower.blocks.modules[0], tower.other_example()
    trunk, whole = tower.split(1), tower(pixels)
    inputs = {"trunk": trunk.states(pixels)}
    trunk.finish(inputs)
    # While the top runs, the first block is still its old self.
    tower.blocks.modules[-1].register_forward_pre_hook(lambda *_: ran.append("forward" in vars(first)))
    torch.testing.assert_close(trunk.finish(inputs), whole)
    assert (ran, tower.trunk, all(weight.requires_grad for weight in tower.parameters())) == ([False], None, True)


def test_a_trunk_has_another_cache_for_other_weights_or_another_depth_but_not_for_other_last_blocks(tmp_path):
    def computed(count, changed=None):
        model = built()
        model.text_tower.train_only(count)
        if changed:
            model.text_tower.backbone.get_parameter(changed).data[0] += 1
        cached = cached_part(model, "text", tmp_path, 1)
        cached([cached.cache.text("a dog")])
        return cached.computed

    assert [computed(1), computed(1), computed(1, "encoder.layer.2.output.dense.bias")] == [1, 0, 0]
    assert computed(1, "encoder.layer.1.output.dense.bias") == computed(1, "embeddings.LayerNorm.bias") == 1
    assert computed(2) == 1


def test_the_trunk_is_frozen_and_the_rest_trains_with_the_statistics_that_it_had():
    tower = built().image_tower
    tower.train_only(1)
    tower.train()
    assert {name.split(".")[1] for name, p in tower.named_parameters() if p.requires_grad} == {"layer4"}
    assert tower.backbone.layer4[0].training
    assert {m.training for m in tower.modules() if isinstance(m, torch.nn.BatchNorm2d)} == {False}


def test_a_tower_from_scratch_trains_whole():
    model = built()
    config = vtssl.Config.load("coco", {"image.pretrained": False, "image.trainable_blocks": 1})
    TrainingModule(model, config).prepare()
    assert all(weight.requires_grad for weight in model.image_tower.parameters())


@pytest.mark.parametrize(("side", "text"), [("image", "bert"), ("text", "bert"), ("text", "gpt2")])
def test_merged_adapters_give_the_same_features_under_the_plain_names(side, text):
    tower = built(text=text).tower(side).eval()
    names, before = tower.state_dict().keys(), tower(tower.other_example())
    tower.train_only(2, lora_rank=2)
    torch.testing.assert_close(tower(tower.other_example()), before)
    blocks = {weight for block in tower.blocks.modules for weight in block.parameters() if weight.requires_grad}
    assert blocks == set(adapter_weights(tower))
    for weight in blocks:
        weight.data += 0.2 * torch.randn_like(weight)
    adapted = tower(tower.other_example())
    assert not adapted.allclose(before, atol=1e-2)
    with merged(tower):
        assert tower.state_dict().keys() == names
        torch.testing.assert_close(tower(tower.other_example()), adapted, rtol=1e-4, atol=1e-4)
    assert torch.equal(tower(tower.other_example()), adapted)


def patches_seen(tower, dropout):
    """The tokens that the last block gets in training, as their positions among those that it gets in eval mode."""
    seen = []
    assert dropout.attach(tower)
    with tower.blocks.modules[-1].register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        tower.eval()(tower.other_example())
        tower.train()(tower.other_example())
    return torch.cdist(seen[1], seen[0]).argmin(dim=2).tolist()


def test_patch_dropout_keeps_the_class_token_and_other_patches_for_each_image_and_step():
    def kept(step, first_row):
        tower, dropout = (
            built("vit_tiny_patch16_224", changes={"data.image_size": 64}).image_tower,
            PatchDropout(0.75, 0),
        )
        tower.train_only(1)
        dropout.step, dropout.first_row = step, first_row
        return patches_seen(tower, dropout)

    rows = kept(0, 0)
    assert [(row[0], len(set(row))) for row in rows] == [(0, 1 + 4)] * 3
    assert len({tuple(row) for row in rows + kept(1, 0)}) == 6
    assert kept(0, 1)[:2] == rows[1:]


@pytest.mark.parametrize("name", ["resnet10t", "convnext_atto", "vit_small_patch16_dinov3"])
def test_patch_dropout_leaves_alone_a_tower_that_needs_its_patches_in_order(name, monkeypatch):
    monkeypatch.setitem(IMAGE, "vit_small_patch16_dinov3", ({"embed_dim": 48, "depth": 2}, 2))
    tower = built(name).image_tower
    tower.train_only(1)
    assert not PatchDropout(0.5, 0).attach(tower)
