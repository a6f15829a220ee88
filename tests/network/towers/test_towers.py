import pytest
import timm
import torch
from PIL import Image
from support import tiny
from text_models import ARCHITECTURES, BERT, CAPTIONS, save_text_model

import vtssl
from vtssl.network.towers.text import TextTower
from vtssl.network.towers.timm_model import TimmTower
from vtssl.network.towers.tokenizer import learn_tokenizer
from vtssl.settings.sections import Data, Text
from vtssl.settings.sections import Image as ImageSettings


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_text_model_in_a_folder_trains_saves_and_ignores_its_batch(scenes, tmp_path, architecture):
    save_text_model(tmp_path / "text", architecture)
    no_options = dict.fromkeys(BERT)
    text = {"name": tmp_path / "text", "pretrained": True, "vocabulary_size": None, "options": no_options}
    model = vtssl.load(vtssl.pretrain(tiny(scenes, tmp_path / "run", {f"text.{k}": v for k, v in text.items()})))
    texts = ["a dog", "", "star " * 3000, "half an emoji \ud83d", "犬 [SEP]"]
    together = model.encode_texts(texts)
    assert together.isfinite().all()
    torch.testing.assert_close(together, torch.cat([model.encode_texts([text]) for text in texts]))


def test_pretrained_text_weights_arrive_in_float32(tmp_path):
    saved = save_text_model(tmp_path, "bert")
    tower = TextTower.build(vtssl.Config(text=Text(name=str(tmp_path))), [])
    torch.testing.assert_close(tower.backbone.state_dict(), saved.float().state_dict())


def test_a_folder_with_no_tokenizer_is_refused(tmp_path):
    save_text_model(tmp_path, "bert", with_tokenizer=False)
    with pytest.raises(vtssl.Error, match="no tokenizer files"):
        TextTower.build(vtssl.Config(text=Text(name=str(tmp_path))), [])


def test_a_caption_cannot_type_a_special_token(trained):
    model = vtssl.load(trained)
    ids = model.tokenize(["a [SEP] b [PAD]"])["input_ids"][0].tolist()
    assert set(ids[1:-1]).isdisjoint(model.text_tower.tokenizer.inner.all_special_ids)


def test_a_learned_vocabulary_repeats_and_holds_the_captions_words():
    first, second = (learn_tokenizer(CAPTIONS, 400) for _ in range(2))
    assert first.get_vocab() == second.get_vocab()
    assert len(first.tokenize("Two dogs")) == 2


@pytest.mark.parametrize(
    ("name", "options", "width"),
    [("mobilenetv3_small_050", {}, 1024), ("vit_tiny_patch16_224", {"depth": 1}, 192), ("test_convnext", {}, 64)],
)
def test_any_timm_model_has_its_measured_width_and_its_own_normalisation(name, options, width):
    tower = TimmTower.build(vtssl.Config(data=Data(image_size=64), image=ImageSettings(name, False, options=options)))
    published = timm.get_pretrained_cfg(name)
    white = tower.normalize(tower.resize(Image.new("RGB", (90, 20), "white"))[None])
    assert tower(white).shape == (1, tower.width) == (1, width)
    expected = [(1 - mean) / std for mean, std in zip(published.mean, published.std, strict=True)]
    assert white[0, :, 0, 0].tolist() == pytest.approx(expected)


def test_a_timm_folder_gives_its_weights(tmp_path):
    saved = timm.create_model("test_resnet").eval()
    timm.models._hub.save_for_hf(saved, tmp_path, safe_serialization=True)
    tower = TimmTower.build(vtssl.Config(data=Data(image_size=32), image=ImageSettings(str(tmp_path))))
    pixels = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(tower(pixels), saved.forward_head(saved.forward_features(pixels), pre_logits=True))


def test_what_follows_from_an_option_is_derived_again(scenes, tmp_path):
    run = vtssl.pretrain(tiny(scenes, tmp_path, {"text.name": "modernbert", "train.steps": 1}))
    assert len(vtssl.load(run).text_tower.backbone.layers) == 1


def test_pooling_a_first_token_that_sees_nothing_is_refused(scenes, tmp_path):
    gpt2 = {"text.name": "gpt2", "text.options": dict.fromkeys(BERT) | ARCHITECTURES["gpt2"]}
    run = vtssl.pretrain(tiny(scenes, tmp_path / "mean", gpt2 | {"train.steps": 0}))
    for start in (gpt2, {"text.name": run}):
        with pytest.raises(vtssl.Error, match="the first token cannot see the rest"):
            vtssl.pretrain(tiny(scenes, tmp_path / "first", start | {"text.pooling": "first"}))
