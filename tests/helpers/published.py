"""Tiny random models, each saved by its own library, and what that library computes with them."""

import json

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from text_models import BERT, CAPTIONS
from torch.nn import functional as F

from vtssl.network.towers.tokenizer import learn_tokenizer

ALIGNED = ("clip", "siglip", "siglip2", "open_clip", "open_clip_siglip", "open_clip_coca")
TEXTS = CAPTIONS[:3]
_SQUARE = {"height": 32, "width": 32}
_OPEN_CLIP = {
    "embed_dim": 12,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 1, "width": 16, "head_width": 8},
    "text_cfg": {"context_length": 16, "layers": 1, "width": 24, "heads": 2},
}


def pictures():
    """Smooth random pictures: wide, tall and square."""
    rng = np.random.default_rng(0)
    sizes = [(75, 50), (41, 67), (32, 32), (120, 90)]
    return [Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)).resize(size) for size in sizes]


def shaken(network):
    """Moves the weights off their initial values, many of which are zeros and ones that would hide mistakes."""
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return network.eval()


def save_aligned(kind, folder):
    torch.manual_seed(0)
    (_save_open_clip if kind.startswith("open_clip") else _save_transformers)(kind, folder)
    return folder


def _save_transformers(kind, folder):
    tokenizer = learn_tokenizer(CAPTIONS, 400)
    if kind == "siglip2":  # AutoTokenizer builds this class, whichever was saved.
        pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"▁,abcdefghijklmnopqrstuvwxyz"]
        tokenizer = transformers.Siglip2Tokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[])
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.sep_token_id}
    text = BERT | ids | {"bos_token_id": tokenizer.cls_token_id, "vocab_size": len(tokenizer), "hidden_size": 24}
    text, vision = text | {"max_position_embeddings": 64}, BERT | {"image_size": 32, "patch_size": 8}
    if kind == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=12)
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=_SQUARE)
    elif kind == "siglip":
        config = transformers.SiglipConfig(text_config=text | {"projection_size": 16}, vision_config=vision)
        images = transformers.SiglipImageProcessor(size=_SQUARE)
        # As in the published one, which was trained with no attention mask.
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids"]
    else:
        vision = BERT | {"num_patches": 16, "patch_size": 8}
        config = transformers.Siglip2Config(text_config=text | {"projection_size": 16}, vision_config=vision)
        images = transformers.Siglip2ImageProcessor(patch_size=8, max_num_patches=16)
    network = shaken(transformers.AutoModel.from_config(config))
    network.logit_scale.data.fill_(2.0)
    tokenizer.model_max_length = 64
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images.save_pretrained(folder)


def save_open_clip_around(text_model, folder, **changes):
    """An open_clip model whose text half and tokenizer are those of the transformers model that is named."""
    text = {"hf_model_name": text_model, "hf_tokenizer_name": text_model, "hf_pooler_type": "mean_pooler"}
    _save_open_clip("open_clip", folder, text_cfg=text | {"hf_proj_type": "linear", "context_length": 16}, **changes)
    return folder


def _save_open_clip(kind, folder, **changes):
    import open_clip

    if kind == "open_clip_coca":
        pooler = {"attentional_pool": True, "attn_pooler_heads": 2, "attn_pooler_queries": 4, "output_tokens": True}
        changes = {
            "custom_text": True,
            "vision_cfg": _OPEN_CLIP["vision_cfg"] | pooler,
            "text_cfg": _OPEN_CLIP["text_cfg"] | {"embed_cls": True, "output_tokens": True, "width": 12},
            "multimodal_cfg": _OPEN_CLIP["text_cfg"] | {"width": 12},
        }
    if kind == "open_clip_timm":
        own = {"depth": 2, "embed_dim": 12, "patch_size": 8, "img_size": 32}
        vision = {"timm_model_name": "vit_tiny_patch16_224", "timm_model_kwargs": own, "timm_pool": "token"}
        changes = {"vision_cfg": vision | {"image_size": 32}}
    config = {"model_cfg": _OPEN_CLIP | changes, "preprocess_cfg": {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}}
    if kind == "open_clip_siglip":
        text = _OPEN_CLIP["text_cfg"] | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last"}
        config["model_cfg"] = _OPEN_CLIP | {"custom_text": True, "init_logit_bias": -10, "text_cfg": text}
        config["preprocess_cfg"]["resize_mode"] = "squash"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    network = shaken(open_clip.create_model(f"local-dir:{folder}", load_weights=False, pretrained_text=False))
    safetensors.torch.save_model(network, str(folder / "open_clip_model.safetensors"))


@torch.no_grad()
def by_its_library(folder, images, texts):
    """The unit-length embeddings of the images and of the texts, and the logits (images, texts)."""
    if (folder / "open_clip_config.json").exists():
        import open_clip

        network, prepare = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
        x = F.normalize(network.eval().encode_image(torch.stack([prepare(image) for image in images])))
        s = F.normalize(network.encode_text(open_clip.get_tokenizer(f"local-dir:{folder}")(texts)))
        return x, s, x @ s.T * network.logit_scale.exp() + (0 if network.logit_bias is None else network.logit_bias)
    network = transformers.AutoModel.from_pretrained(folder)
    padding = {"padding": True} if network.config.model_type == "clip" else {"padding": "max_length"}
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt", **padding)
    tokens.pop("token_type_ids", None)
    output = network(**tokens, **transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt"))
    return output.image_embeds, output.text_embeds, output.logits_per_image


def save_vision_model(kind, folder):
    """A ViT, a DINOv2 or a ResNet, with the image processor that the published ones have."""
    torch.manual_seed(0)
    options = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    options = options if kind == "resnet" else BERT | {"image_size": 32, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, **options)
    # The published ViT is a classifier, and so has no pooler.
    builder = transformers.AutoModel if kind == "dinov2" else transformers.AutoModelForImageClassification
    shaken(builder.from_config(config)).save_pretrained(folder)
    {
        "vit": transformers.ViTImageProcessor(size=_SQUARE),
        "dinov2": transformers.BitImageProcessor(size={"shortest_edge": 37}, crop_size=_SQUARE),
        "resnet": transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875),
    }[kind].save_pretrained(folder)
    return folder
