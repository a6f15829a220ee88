"""Runs, students and ONNX exports side by side: their mean recall on a test manifest, their size and their speed.

The speeds are set against transformers in float32, with the model that the first run began as. All include reading
and resizing the images, and tokenizing.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from measure import alternating
from PIL import Image
from transformers import AutoModel, AutoProcessor

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.gallery import Pairing
from vtssl.inference.extraction import in_order
from vtssl.inference.gallery import open_gallery
from vtssl.inference.index import image_embeddings, text_embeddings
from vtssl.settings.sections import Data
from vtssl.training.recall import PairFeatures

IMAGES, QUERIES = 16, 10


def speed(images: Callable[[list[str]], Any], texts: Callable[[list[str]], Any], paths: list[str], queries: list[str]):
    """Images a second, and the milliseconds of one query."""
    times = []
    for encode, inputs in [
        (images, paths[:2]),
        (texts, queries[:1]),
        (images, paths),
        *((texts, [q]) for q in queries),
    ]:
        started = time.perf_counter()
        encode(inputs)
        times.append(time.perf_counter() - started)
    return len(paths) / times[2], 1000 * statistics.median(times[3:])


def of_transformers(name: str) -> tuple[Callable, Callable]:
    model, processor = AutoModel.from_pretrained(name, dtype=torch.float32), AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def images(paths: list[str]) -> Any:
        opened = [Image.open(path).convert("RGB") for path in paths]
        return model.get_image_features(**processor(images=opened, return_tensors="pt"))

    @torch.inference_mode()
    def texts(queries: list[str]) -> Any:
        tokens = processor(text=queries, padding="max_length", truncation=True, return_tensors="pt")
        return model.get_text_features(tokens["input_ids"])

    return images, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", help="a manifest")
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL", help="a run, and then runs or ONNX folders")
    parser.add_argument("--peer", default=vtssl.Config.load("adapt").init, help="the model that transformers loads")
    parser.add_argument("--rounds", type=int, default=3, help="of timing; with 0 it only scores")
    given = parser.parse_args()
    records, models = Splits(Data(test=given.test)).test, {path: vtssl.load(path) for path in given.models}
    rows, texts, pairs = Pairing.of(records, models[given.models[0]].text_tower.tokenizer)
    paths, recalls = [str(records.image(row)) for row in rows], {}
    for path, model in models.items():  # Through the index, so that a student reuses its teacher's images.
        x = torch.from_numpy(in_order(image_embeddings(model.embedder(), open_gallery(paths), None), len(paths)))
        s = torch.from_numpy(in_order(text_embeddings(model.embedder(), texts), len(texts)))
        recalls[path] = 100 * PairFeatures(x, s, pairs, torch.arange(len(x)), records).scored(x, s).score
        print(f"{path}: mean recall {recalls[path]:.2f}", flush=True)
    if not given.rounds:
        return
    encoders = {"transformers": of_transformers(given.peer)} | {
        path: [partial(encode, projected=True) for encode in (model.encode_images, model.encode_texts)]
        for path, model in models.items()
    }
    sample = paths[:IMAGES], texts[:: max(1, len(texts) // QUERIES)][:QUERIES]
    found = alternating({name: partial(speed, *own, *sample) for name, own in encoders.items()}, given.rounds)
    print("\n| Model | Mean recall | MB | Images a second | Milliseconds for a query |\n|---|---|---|---|---|")
    for name, (images, query) in ((name, np.median(own, axis=0)) for name, own in found.items()):
        about = " | "
        if name in models:
            files = (name / "model" if (name / "model").is_dir() else name).rglob("*")
            about = f"{recalls[name]:.1f} | {sum(file.stat().st_size for file in files) / 1e6:.0f}"
        print(f"| {Path(name).name} | {about} | {images:.1f} | {query:.1f} |")


if __name__ == "__main__":
    main()
