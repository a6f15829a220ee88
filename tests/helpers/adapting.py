"""`adapt-small` with tiny towers of three blocks each."""

import torch
import transformers
from published import shaken
from text_models import BERT

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.network.towers.tokenizer import learn_tokenizer
from vtssl.settings.sections import Data


def save_towers(folder, scenes):
    """Returns the settings that name them."""
    torch.manual_seed(0)
    size, square = BERT | {"num_hidden_layers": 3}, {"height": 32, "width": 32}
    shaken(transformers.Dinov2Model(transformers.Dinov2Config(**size, image_size=32, patch_size=8))).save_pretrained(
        folder / "image"
    )
    transformers.ViTImageProcessor(size=square).save_pretrained(folder / "image")
    vocabulary = learn_tokenizer(Splits(Data(root=str(scenes))).train.captions, 400)
    config = transformers.BertConfig(**size, vocab_size=len(vocabulary), pad_token_id=vocabulary.pad_token_id)
    shaken(transformers.BertModel(config)).save_pretrained(folder / "text")
    vocabulary.save_pretrained(folder / "text")
    return {"image.name": str(folder / "image"), "text.name": str(folder / "text"), "data.root": str(scenes)}


def adapting(towers, out, changes=None):
    small = {"data.image_size": 32, "head.dim": 12, "train.batch_size": 16, "train.steps": 10, "train.lr": 3e-3}
    small |= {"image.trainable_blocks": 1, "text.trainable_blocks": 2, "train.precision": "fp32", "data.workers": 0}
    return vtssl.Config.load("adapt-small", towers | small | {"out": out} | (changes or {}))
