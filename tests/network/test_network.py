"""The model as a part of a user's own network and data loader."""

import pickle

import pytest
import torch
from published import ALIGNED, pictures
from torch.nn import functional as F

import vtssl

TEXTS = ["A red star", "two dogs on a beach"]


@pytest.fixture(params=["run", *ALIGNED])
def model(request, trained, aligned):
    return vtssl.load(trained if request.param == "run" else aligned(request.param))


def test_calling_it_gives_what_encoding_does_with_gradients(model):
    images = pictures()
    output = model(torch.stack([model.transform(image) for image in images]), model.tokenizer(TEXTS))
    expected = [
        encode(given, projected)
        for projected in (False, True)
        for encode, given in ((model.encode_images, images), (model.encode_texts, TEXTS))
    ]
    torch.testing.assert_close(list(output), expected, atol=1e-5, rtol=1e-4)
    F.mse_loss(output.image_embeddings[:2], output.text_embeddings).backward()
    assert all(
        any(w.grad is not None and w.grad.any() for w in tower.parameters()) for tower in model.towers().values()
    )


def test_either_side_may_be_left_out(model):
    images, texts = model(model.preprocess(pictures())), model(tokens=model.tokenize(TEXTS))
    assert (images.text_features, texts.image_embeddings) == (None, None)
    torch.testing.assert_close(images.image_features, model.encode_images(pictures()), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["transform", "tokenizer", "preprocess", "tokenize"])
def test_its_preprocessing_pickles_without_the_weights(name, model):
    given = {"transform": pictures()[0], "preprocess": pictures()}.get(name, TEXTS)
    pickled = pickle.dumps(getattr(model, name))
    assert b"_rebuild_parameter" not in pickled and b"_rebuild_parameter" in pickle.dumps(model.log_temperature)
    torch.testing.assert_close(pickle.loads(pickled)(given), getattr(model, name)(given), rtol=0, atol=0)
