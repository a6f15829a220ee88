"""Models that sentence-transformers has wrapped, and adapters that peft has saved."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from published import TEXTS, by_its_library, pictures
from stand_in_hub import stand_in_hub
from support import edit_json
from text_models import save_text_model

import vtssl
from vtssl.network.starting import starting_model
from vtssl.network.towers.networks import load_network, published_config
from vtssl.workflows.export import export


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def scores(name):
    return vtssl.load(name).similarity(pictures(), TEXTS, logits=True)


def as_towers(name):
    config = vtssl.Config.load("coco", {"image.name": str(name), "text.name": str(name), "data.image_size": 32})
    return starting_model(config).eval()


def assert_same_towers(name, plain):
    for ours, theirs in zip(as_towers(name).towers().values(), as_towers(plain).towers().values(), strict=True):
        close(ours(ours.other_example()), theirs(theirs.other_example()))


def wrapped(model, folder, subfolder, *further):
    """As sentence-transformers saves it now, or with a subfolder as its first releases did."""
    from sentence_transformers import SentenceTransformer

    whole = SentenceTransformer(str(model), device="cpu")
    whole.extend(further)
    whole.save(str(folder), create_model_card=False)
    if subfolder:
        (folder / subfolder).mkdir()
        for file in list(folder.glob("*.*")):
            if file.name not in ("modules.json", "config_sentence_transformers.json"):
                file.rename(folder / subfolder / file.name)
        kind = f"sentence_transformers.models.{subfolder[2:]}"
        edit_json(folder / "modules.json", lambda modules: modules[0].update(path=subfolder, type=kind))
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize("subfolder", ["", "0_CLIPModel"])
def test_a_wrapped_clip_gives_its_embeddings_from_a_folder_and_from_the_hub(subfolder, aligned, tmp_path):
    from sentence_transformers.base.modules import Normalize

    theirs = wrapped(aligned("clip"), folder := tmp_path / "model", subfolder, Normalize())
    expected = theirs.similarity(theirs.encode(pictures()), theirs.encode(TEXTS))
    close(vtssl.load(folder).similarity(pictures(), TEXTS), expected)
    assert_same_towers(folder, aligned("clip"))
    with stand_in_hub(tmp_path / "cache") as hub:
        hub.is_mirror = True
        hub.publish("org/model", folder)
        for hub.state in ("up", "down"):
            hub.new_process()
            close(vtssl.load("org/model").similarity(pictures(), TEXTS), expected)


def test_what_would_change_a_wrapped_clips_embeddings_is_followed_or_named(aligned, tmp_path, caplog):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense

    wrapped(aligned("clip"), tmp_path, "", Dense(12, 4))
    with pytest.raises(vtssl.Error, match=r"depend on its Dense.*no modules\.json"):
        vtssl.load(tmp_path)
    as_towers(tmp_path)
    assert "without its Dense" in caplog.text
    edit_json(tmp_path / "modules.json", list.pop)
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(model_max_length=4))
    theirs = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS, normalize_embeddings=True)
    close(vtssl.load(tmp_path).encode_texts(TEXTS, projected=True), torch.from_numpy(theirs))
    prompts = {"prompts": {"a": "a photo of "}, "default_prompt_name": "a"}
    edit_json(tmp_path / "config_sentence_transformers.json", lambda config: config.update(prompts))
    with pytest.raises(vtssl.Error, match="depend on its prompt"):
        vtssl.load(tmp_path)


def test_a_text_model_may_be_in_a_subfolder_too(tmp_path):
    save_text_model(tmp_path / "bert", "bert")
    theirs = wrapped(tmp_path / "bert", tmp_path / "model", "0_Transformer")
    config = vtssl.Config.load("demo").changed({"text.name": str(tmp_path / "model"), "text.options": {}})
    tower = starting_model(config.changed({"text.vocabulary_size": None, "text.pretrained": True})).text_tower.eval()
    close(tower(tower.collate(TEXTS)), theirs.float().encode(TEXTS, convert_to_tensor=True))


def adapted(network, folder, **options):
    """Saves an adapter for a network, and returns the two as peft runs them."""
    torch.manual_seed(0)
    model = peft.get_peft_model(network, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture
def adapter(aligned, tmp_path):
    """An adapter for tmp_path/base. peft's own merge of the two is tmp_path/merged."""
    base = shutil.copytree(aligned("clip"), tmp_path / "base")
    options = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["visual_projection"], "use_dora": True}
    model = adapted(transformers.AutoModel.from_pretrained(base), tmp_path / "out/adapter", **options)
    model.merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "merged"))
    return tmp_path / "out/adapter"


def name_base(adapter, name, **more):
    edit_json(adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path=name, **more))


@pytest.mark.parametrize("beside_its_base", [False, True])
def test_an_adapter_is_merged_and_trains_and_is_exported(beside_its_base, adapter, scenes, tmp_path):
    expected = by_its_library(tmp_path / "merged", pictures(), TEXTS)[2]
    assert not scores(tmp_path / "base").allclose(expected, atol=0.01)
    if beside_its_base:
        shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "base")
    close(scores(adapter), expected)
    assert_same_towers(adapter, tmp_path / "merged")
    assert all(weight.requires_grad for weight in vtssl.load(adapter).image_tower.parameters())
    settings = {"init": adapter, "data.root": scenes, "train.batch_size": 8, "train.steps": 1, "data.workers": 0}
    run = vtssl.pretrain(vtssl.Config.load("coco", settings | {"out": tmp_path / "run"}))
    export(run / "untrained", "original", tmp_path / "export")
    close(by_its_library(tmp_path / "export", pictures(), TEXTS)[2], expected)


def test_an_adapters_base_is_found_or_the_trouble_is_named(adapter, aligned, tmp_path, monkeypatch):
    expected = scores(tmp_path / "merged")
    with stand_in_hub(tmp_path / "cache") as hub:
        name_base(adapter, "base")
        close(scores(adapter), expected)
        monkeypatch.chdir(shutil.copytree(aligned("siglip"), tmp_path / "elsewhere/base").parent)
        with pytest.raises(vtssl.Error, match=r"which may be .*base or .*base\. Set base_model_name_or_path"):
            vtssl.load(adapter)
        for gone in ("/gone/base", "org/gone", None):
            name_base(adapter, gone)
            with pytest.raises(vtssl.Error, match=r"an adapter.*Set base_model_name_or_path"):
                vtssl.load(adapter)
        hub.publish("org/base", tmp_path / "base", "v1")
        name_base(adapter, "org/base", revision="v1")
        # A repository's own weights, which are merged already, must not get the adapter again.
        hub.publish("org/adapter", shutil.copytree(adapter, tmp_path / "merged", dirs_exist_ok=True))
        for hub.state in ("up", "down"):
            hub.new_process()
            close(scores("org/adapter"), expected)


def test_an_adapters_own_preprocessing_comes_before_its_bases(adapter, tmp_path):
    edit_json(tmp_path / "merged/preprocessor_config.json", lambda config: config.update(image_mean=[0.1] * 3))
    for file in ("preprocessor_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "merged" / file, adapter)
        (tmp_path / "base" / file).unlink()
    close(scores(adapter), scores(tmp_path / "merged"))


def test_an_adapter_that_cannot_be_merged_is_refused(adapter):
    weights = safetensors.torch.load_file(file := adapter / "adapter_model.safetensors")
    safetensors.torch.save_file({name.replace("layers.0", "layers.7"): own for name, own in weights.items()}, file)
    with pytest.raises(vtssl.Error, match=r"no place for .*layers\.7"):
        vtssl.load(adapter)
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    peft.PromptTuningConfig(num_virtual_tokens=2, base_model_name_or_path=base).save_pretrained(adapter)
    with pytest.raises(vtssl.Error, match="learns prompts"):
        vtssl.load(adapter)
    file.unlink()
    with pytest.raises(vtssl.Error, match="has no weights"):
        vtssl.load(adapter)


@pytest.mark.parametrize(
    ("trained_as", "wanted"),
    [("ForSequenceClassification", ""), ("ForSequenceClassification", "ForMaskedLM"), ("", "ForMaskedLM")],
)
def test_an_adapter_may_have_been_trained_with_another_head(trained_as, wanted, tmp_path):
    save_text_model(base := tmp_path / "base", "bert")
    network = getattr(transformers, f"AutoModel{trained_as}").from_pretrained(base).float()
    options = {"target_modules": ["query"], "task_type": "SEQ_CLS" if trained_as else None}
    adapted(network, name := str(tmp_path / "adapter"), **options)
    ours, _ = load_network(getattr(transformers, f"AutoModel{wanted}"), name, published_config(name))
    ids = torch.tensor([[5, 6, 7]])
    close(ours.base_model(ids).last_hidden_state, network.base_model(ids).last_hidden_state)


def test_an_adapter_may_have_the_names_of_transformers_4(vision_model, tmp_path):
    network = transformers.AutoModelForImageClassification.from_pretrained(vision_model("vit"))
    adapted(network, tmp_path, target_modules=["q_proj"], modules_to_save=["classifier"])
    weights = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    earlier = (name.replace("layers", "encoder.layer").replace("q_proj", "attention.query") for name in weights)
    safetensors.torch.save_file(dict(zip(earlier, weights.values(), strict=True)), file)
    edit_json(tmp_path / "adapter_config.json", lambda config: config.update(target_modules=["query"]))
    ours, _ = load_network(transformers.AutoModel, str(tmp_path), published_config(str(tmp_path)))
    close(ours(pixels := torch.randn(1, 3, 32, 32)).last_hidden_state, network.vit(pixels).last_hidden_state)


def test_an_adapter_may_have_been_trained_on_one_half(aligned, tmp_path):
    half = transformers.CLIPVisionModel.from_pretrained(aligned("clip"))
    adapted(half, tmp_path, target_modules=["q_proj"])
    model = vtssl.load(tmp_path)
    close(model.encode_images(pictures()), half(model.preprocess(pictures())).pooler_output)
    close(model.encode_texts(TEXTS), vtssl.load(aligned("clip")).encode_texts(TEXTS))
