"""Rows a second of `encode_images` and `encode_texts`, and of the libraries that people use for the same."""

import tempfile
import time
from collections.abc import Callable

import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from trainers import Task

import vtssl


def encoders(task: Task, paths: list[str], texts: list[str]) -> dict[str, Callable[[], float]]:
    towers, device = task.towers, task.device
    settings = {"image.name": towers.image, "text.name": towers.text, "data.train": task.manifest, "train.steps": 0}
    with tempfile.TemporaryDirectory() as out:
        config = vtssl.Config.load("coco-paper", settings | {"out": out})
        model = vtssl.load(vtssl.pretrain(config), device)
    sentences = SentenceTransformer(towers.text, device=device)
    network = timm.create_model(towers.image, pretrained=True, num_classes=0).to(device).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))

    @torch.no_grad()
    def plain_timm(paths: list[str]) -> None:
        for start in range(0, len(paths), 32):
            images = [transform(Image.open(path).convert("RGB")) for path in paths[start : start + 32]]
            network(torch.stack(images).to(device)).cpu()

    def timed(encode: Callable, rows: list[str]) -> Callable[[], float]:
        def rate() -> float:
            started = time.perf_counter()
            encode(rows)
            return len(rows) / (time.perf_counter() - started)

        encode(rows[:32])
        return rate

    return {
        "images, timm": timed(plain_timm, paths),
        "images, vtssl": timed(model.encode_images, paths),
        "texts, sentence-transformers": timed(sentences.encode, texts),
        "texts, vtssl": timed(model.encode_texts, texts),
    }
