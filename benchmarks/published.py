"""Published models in vtssl against their own libraries, and SigLIP's recalls against clip_benchmark's.

clip_benchmark pins an old torch, so install it alone: pip install --no-deps clip_benchmark
"""

import argparse
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from clip_benchmark.metrics import zeroshot_retrieval
from PIL import Image
from sentence_transformers import SentenceTransformer

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.features import image_features
from vtssl.evaluation.gallery import RetrievalSet
from vtssl.evaluation.retrieval import RECALL_AT, score_retrieval
from vtssl.network.starting import starting_model
from vtssl.runtime.distributed import ALONE

SIGLIP, SENTENCES = "google/siglip-base-patch16-224", "sentence-transformers/all-MiniLM-L6-v2"
VISION = ("facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224")


def report(what, ours, theirs):
    print(f"{what}: the largest difference is {(ours - theirs).abs().max():.1e}", flush=True)


@torch.no_grad()
def embeddings(files, texts, siglip, sentences, vision):
    images, model = [Image.open(file).convert("RGB") for file in files], vtssl.load(siglip)
    inputs = transformers.AutoProcessor.from_pretrained(siglip)(
        images, texts, padding="max_length", return_tensors="pt"
    )
    theirs = transformers.AutoModel.from_pretrained(siglip)(**inputs)
    report("SigLIP, images", model.encode_images(files, projected=True), theirs.image_embeds)
    report("SigLIP, texts", model.encode_texts(texts, projected=True), theirs.text_embeds)
    report("SigLIP, logits", model.similarity(files, texts, logits=True), theirs.logits_per_image)
    for name in vision:
        inputs = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
        settings = {"image.name": name, "text.name": sentences, "data.image_size": inputs.pixel_values.shape[-1]}
        config = vtssl.Config.load("coco", settings).resolved()
        model = starting_model(config).eval()
        network = transformers.AutoModel.from_pretrained(name)
        theirs, is_vit = network(**inputs), network.config.model_type == "vit"
        pooled = theirs.last_hidden_state[:, 0] if is_vit else theirs.pooler_output.flatten(1)
        report(name, model.encode_images(files), pooled)
    theirs = SentenceTransformer(sentences, device="cpu").encode(texts, convert_to_tensor=True)
    report(sentences, model.text_tower(model.tokenize(texts)), theirs)


def recalls(val, siglip):
    model = vtssl.load(siglip)
    gallery = RetrievalSet.of(model, image_features(model, None, val, ALONE, 0), ALONE)
    ours = score_retrieval(gallery)
    # Its model and its tokenizer only pass the embeddings on.
    same = SimpleNamespace(encode_image=lambda x: x, encode_text=lambda s: s)
    captions = [gallery.pairs[gallery.pairs[:, 0] == row, 1].tolist() for row in range(len(gallery.rows))]
    batches = [(gallery.images, captions)]
    theirs = zeroshot_retrieval.evaluate(same, batches, gallery.text_features.__getitem__, "cpu", False, RECALL_AT)
    for way, name in {"text_to_image": "image", "image_to_text": "text"}.items():
        for k in RECALL_AT:
            key = f"standard_{way}_r{k}"
            print(f"{key}: {ours[key]:.6f}, and clip_benchmark {theirs[f'{name}_retrieval_recall@{k}']:.6f}")
    print(f"mean_recall: {ours['mean_recall']:.4f} ({ours['mean_recall_low']:.4f} to {ours['mean_recall_high']:.4f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path, help="a folder in COCO's layout")
    parser.add_argument("--siglip", default=SIGLIP, help="default: %(default)s")
    parser.add_argument("--sentences", default=SENTENCES, help="default: %(default)s")
    parser.add_argument("--vision", nargs="+", default=VISION, help="default: %(default)s")
    given = parser.parse_args()
    config = vtssl.Config.load("coco", {"data.root": given.coco}).resolved()
    val = Splits(config.data, config.task.needs).val
    # The largest files are the photographs that were not squashed to squares.
    files = sorted((given.coco / "val2017").iterdir(), key=lambda file: -file.stat().st_size)[:8]
    embeddings(files, list(val.captions)[:40:5], given.siglip, given.sentences, given.vision)
    recalls(val, given.siglip)
