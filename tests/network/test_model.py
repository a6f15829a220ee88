import json
import shutil

import pytest
import torch
from PIL import Image
from support import edit_json, python, tiny

import vtssl
from vtssl.runtime.kernels import onednn


@pytest.fixture
def model(trained):
    return vtssl.load(trained)


@pytest.fixture
def paths(scenes):
    return sorted((scenes / "val2017").iterdir())


def test_a_rows_features_do_not_depend_on_its_batch_or_on_the_mode(model, paths):
    texts = ["a star", "a red ring beside a blue box and a green bar", "a disc"]
    images_alone = torch.cat([model.encode_images([Image.open(path)]) for path in paths])
    texts_alone = torch.cat([model.encode_texts([text]) for text in texts])
    model.train()
    with torch.autocast("cpu"):
        images, together = model.encode_images(map(str, paths), batch_size=5), model.encode_texts(texts)
    torch.testing.assert_close((images, together), (images_alone, texts_alone))
    assert model.image_tower.training
    assert (images.dtype, images.requires_grad) == (torch.float32, False)


def test_projections_are_the_head_at_unit_length(model, paths):
    for encode, inputs in ((model.encode_images, paths), (model.encode_texts, ["a star", "a ring"])):
        expected = torch.nn.functional.normalize(model.head(encode(inputs)))
        torch.testing.assert_close(encode(inputs, projected=True), expected)


def test_the_differentiable_parts_give_the_same_features(model, paths):
    zx = model.image_tower(model.preprocess(paths))
    zs = model.text_map(model.text_tower(model.tokenize(["a star"])))
    assert zx.requires_grad and zs.requires_grad
    torch.testing.assert_close((zx, zs), (model.encode_images(paths), model.encode_texts(["a star"])))


def test_evaluation_sees_the_edges_of_a_wide_image(model):
    plain, marked = Image.new("RGB", (400, 40)), Image.new("RGB", (400, 40))
    marked.paste("white", (0, 0, 20, 40))
    assert not torch.equal(*model.preprocess([plain, marked]))


def test_no_input_gives_no_rows_and_one_input_gives_one(model, paths):
    assert model.encode_images([]).shape == model.encode_texts([]).shape == (0, 16)
    assert model.encode_images(paths[0]).shape == model.encode_texts("a star").shape == (1, 16)


def test_wrong_inputs_are_named(model):
    with pytest.raises(vtssl.Error, match=r"absent\.jpg is missing"):
        model.encode_images(["absent.jpg"])
    with pytest.raises(vtssl.Error, match="Text 1 is None"):
        model.encode_texts(["a", None])


@pytest.mark.slow
def test_a_moved_run_loads_with_no_network_no_data_and_no_training_code(own_scenes, tmp_path):
    run = vtssl.pretrain(tiny(own_scenes, tmp_path / "run"))
    expected = vtssl.load(run).encode_texts(["a red star"])
    shutil.rmtree(own_scenes)
    moved = run.rename(tmp_path / "moved")
    program = """
import sys, vtssl
print(vtssl.load(sys.argv[1]).encode_texts(["a red star"]).tolist())
loaded = [name for name in sys.modules if name.startswith(("vtssl.training", "vtssl.workflows."))]
assert loaded == ["vtssl.workflows.loading"], loaded
"""
    done = python("-c", program, moved, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")})
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), expected)


def test_a_newer_format_is_refused(own_run):
    edit_json(own_run / "model/model.json", lambda content: content.update(format_version=99))
    with pytest.raises(vtssl.Error, match="Upgrade vtssl"):
        vtssl.load(own_run)


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "text/config.json", "text/tokenizer.json"])
def test_a_cut_file_is_reported_as_damage(own_run, name):
    file = own_run / "model" / name
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(vtssl.Error, match="damaged"):
        vtssl.load(own_run)


def test_a_loaded_model_has_plain_linear_layers_whatever_kernel_encodes(trained, monkeypatch):
    monkeypatch.setattr(onednn, "_onednn_is_faster", lambda: True)
    model, during = vtssl.load(trained), []
    model.text_map.register_forward_hook(lambda layer, *_: during.append(type(layer)))
    model.encode_texts(["a star"])
    assert during == [onednn.OneDnnLinear]
    assert {type(layer) for layer in model.modules() if isinstance(layer, torch.nn.Linear)} == {torch.nn.Linear}


def test_each_side_can_have_its_own_head(scenes, paths, tmp_path):
    model = vtssl.load(vtssl.pretrain(tiny(scenes, tmp_path, {"head.shared": False})))
    for encode, inputs, head in ((model.encode_images, paths, model.head), (model.encode_texts, "a", model.text_head)):
        torch.testing.assert_close(encode(inputs, projected=True), torch.nn.functional.normalize(head(encode(inputs))))
    with pytest.raises(vtssl.Error, match="Add modality="):
        model.project(model.encode_texts("a"))
