"""Towers from transformers, open_clip and sentence-transformers, against those libraries."""

import pytest
import torch
import transformers
from published import TEXTS, pictures, shaken
from support import save_model, tiny
from text_models import ARCHITECTURES, CAPTIONS, save_text_model

import vtssl
from vtssl.network.files import restore_model
from vtssl.network.starting import starting_model
from vtssl.network.towers.tokenizer import learn_tokenizer


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def tower(side, name, tmp_path, changes=None):
    """A model with that tower, after saving and restoring it."""
    own = {"name": name, "pretrained": True, "options": dict.fromkeys(tiny(None, "x").towers[side].options)}
    own |= {"vocabulary_size": None, "dropout": None} if side == "text" else {"small_stem": False}
    config = tiny(None, "unused", {f"{side}.{key}": value for key, value in own.items()} | (changes or {}))
    save_model(starting_model(config.resolved(), CAPTIONS), tmp_path / "saved")
    return restore_model(tmp_path / "saved").eval()


@torch.no_grad()
def outputs(folder, **options):
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(pictures(), return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder)(**inputs, **options)


@pytest.mark.parametrize("kind", ["vit", "dinov2", "resnet"])
def test_a_vision_model_computes_what_transformers_does(kind, vision_model, tmp_path):
    theirs = outputs(vision_model(kind))
    expected = theirs.last_hidden_state[:, 0] if kind == "vit" else theirs.pooler_output.flatten(1)
    close(tower("image", vision_model(kind), tmp_path).encode_images(pictures()), expected)


def test_the_class_token_is_joined_with_the_mean_of_the_patches(vision_model, tmp_path):
    model = tower("image", vision_model("dinov2"), tmp_path, {"image.pooling": "class_and_mean"})
    tokens = outputs(vision_model("dinov2")).last_hidden_state
    close(model.encode_images(pictures()), torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1))
    with pytest.raises(vtssl.Error, match="has no class token"):
        tower("image", vision_model("resnet"), tmp_path, {"image.pooling": "class_and_mean"})


@pytest.mark.parametrize(("kind", "options"), [("vit", {"interpolate_pos_encoding": True}), ("dinov2", {})])
def test_another_size_interpolates_the_positions_as_transformers_does(kind, options, vision_model, tmp_path):
    model = tower("image", vision_model(kind), tmp_path, {"data.image_size": 48})
    theirs = transformers.AutoModel.from_pretrained(vision_model(kind))(model.preprocess(pictures()), **options)
    close(model.encode_images(pictures()), theirs.last_hidden_state[:, 0].detach())
    with pytest.raises(vtssl.Error, match=r"data\.image_size 40 or 48"):
        tower("image", vision_model(kind), tmp_path, {"data.image_size": 44})


def test_a_timm_transformer_refuses_a_size_that_its_patches_do_not_cover(tmp_path):
    with pytest.raises(vtssl.Error, match=r"data\.image_size 28 or 42"):
        tower("image", "vit_small_patch14_dinov2", tmp_path, {"data.image_size": 40, "image.pretrained": False})


@pytest.mark.parametrize("kind", ["clip", "siglip", "siglip2", "open_clip"])
def test_either_half_of_an_aligned_model_is_a_tower(kind, aligned, tmp_path):
    whole, image, text = (
        vtssl.load(aligned(kind)),
        *(tower(side, aligned(kind), tmp_path / side) for side in ("image", "text")),
    )
    close(image.encode_images(pictures()), whole.encode_images(pictures()))
    close(text.text_tower(text.tokenize(TEXTS)).detach(), whole.encode_texts(TEXTS))


def test_a_t5_needs_no_decoder(tmp_path):
    tokenizer = learn_tokenizer(CAPTIONS, 400)
    network = shaken(
        transformers.T5EncoderModel(transformers.T5Config(**ARCHITECTURES["t5"], vocab_size=len(tokenizer)))
    )
    for part in (network, tokenizer):
        part.save_pretrained(tmp_path / "t5")
    model = tower("text", tmp_path / "t5", tmp_path)
    tokens = model.tokenize(TEXTS[:1])
    close(model.text_tower(tokens), network(**tokens).last_hidden_state.mean(dim=1))


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("modes", [["cls"], ["max", "mean"], ["mean_sqrt_len_tokens", "weightedmean", "lasttoken"]])
def test_a_sentence_model_keeps_its_pooling_dense_layer_and_prompt(modes, include_prompt, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    save_text_model(tmp_path / "bert", "bert")
    pooling = Pooling(16, pooling_mode=modes, include_prompt=include_prompt)
    modules = [Transformer(str(tmp_path / "bert")), pooling, Dense(16 * len(modes), 6), Normalize()]
    theirs = SentenceTransformer(modules=modules, prompts={"q": "a red "}, default_prompt_name="q", device="cpu")
    shaken(theirs.float()).save(str(tmp_path / "sentence"), create_model_card=False)
    model = tower("text", tmp_path / "sentence", tmp_path)
    close(model.text_tower(model.tokenize(TEXTS)).detach(), theirs.encode(TEXTS, convert_to_tensor=True))


def test_a_tokenizer_with_tokens_beyond_the_embeddings_is_refused(tmp_path):
    save_text_model(tmp_path / "bert", "bert")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "bert")
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(tmp_path / "bert")
    with pytest.raises(vtssl.Error, match="'zebra', beyond"):
        tower("text", tmp_path / "bert", tmp_path)


def test_a_causal_model_cannot_pool_its_first_token(tmp_path):
    save_text_model(tmp_path / "gpt2", "gpt2")
    with pytest.raises(vtssl.Error, match="cannot see the rest"):
        tower("text", tmp_path / "gpt2", tmp_path, {"text.pooling": "first"})
