"""Search: the time of a second search or command, the memory for a million embeddings, and the rate of encoding.

python benchmarks/search.py second [--model NAME]
python benchmarks/search.py command [--model ONNX_FOLDER]
python benchmarks/search.py memory
python benchmarks/search.py encoding --images FOLDER [--model NAME]
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import alternating, in_fresh_process, megabytes, table
from PIL import Image

import vtssl
from vtssl.data.scenes import draw_scenes
from vtssl.data.sources.readers.folders import image_files
from vtssl.inference.gallery import open_gallery
from vtssl.inference.index import open_index
from vtssl.inference.keys import image_keys
from vtssl.network.model import Model

QUERY, WIDTH, IN_A_FOLDER = "a red circle", 768, 1000
SIGLIP = "google/siglip-base-patch16-224"


def tiny_model(folder: Path) -> str:
    draw_scenes(folder / "scenes", train=32, val=8)
    small = {"data.image_size": 32, "head.dim": WIDTH, "train.batch_size": 16, "train.steps": 0}
    config = vtssl.Config.load("demo", small | {"data.root": folder / "scenes", "out": folder / "run"})
    return str(vtssl.pretrain(config))


def draw(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for number in range(count):
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"IMG_{number:06d}.jpg")


def fill_index(model: Model, images: Path) -> int:
    """Stores a random embedding for each image, as if it had been encoded. Returns the number of images."""
    keys, width = image_keys(open_gallery(images).images), model.encode_texts([QUERY], projected=True).shape[1]
    index = open_index(model.embedder())
    block = torch.nn.functional.normalize(torch.randn(min(len(keys), 50_000), width)).numpy()
    for start in range(0, len(keys), len(block)):
        part = keys[start : start + len(block)]
        index.append(part, block[: len(part)])
    return len(set(keys))


def one_search(name: str, images: Path) -> dict[str, float]:
    started = time.perf_counter()
    model = vtssl.load(name)
    loaded, before = time.perf_counter(), megabytes("VmRSS")
    assert len(model.search(QUERY, images)) == 10
    return {
        "loading": loaded - started,
        "rest": time.perf_counter() - loaded,
        "before": before,
        "peak": megabytes("VmHWM"),
    }


def second(folder: Path, arguments: argparse.Namespace) -> None:
    name, images, count = arguments.model or tiny_model(folder), folder / "images", arguments.count or 10_000
    draw(images, count)
    if arguments.model:
        fill_index(vtssl.load(name), images)
    else:
        vtssl.load(name).search(QUERY, images)
    runs = [in_fresh_process(one_search, name, images) for _ in range(arguments.rounds)]
    parts = {"Loading the model, after the imports": "loading", "The rest": "rest"}
    figures = {title: [run[key] for run in runs] for title, key in parts.items()}
    table(f"Seconds of a second search of {count:,} images", figures)


def command(folder: Path, arguments: argparse.Namespace) -> None:
    """From the start of `vtssl search` to its end, for a folder and for a manifest with ids and columns."""
    name, images, count = arguments.model or tiny_model(folder), folder / "images", arguments.count or 100_000
    draw(images, count)
    fill_index(vtssl.load(name), images)
    rows = (f"P{n // 2},IMG_{n:06d}.jpg,product {n // 2},colour {n // 2 % 9}\n" for n in range(count))
    (manifest := folder / "catalogue.csv").write_text("sku,image,title,colour\n" + "".join(rows))
    of_manifest = [manifest, "--data.images", images]

    def seconds(*source: object) -> float:
        started, words = time.perf_counter(), ["search", name, QUERY, "--images", *map(str, source)]
        subprocess.run([sys.executable, "-m", "vtssl", *words], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started

    sources = {
        "A folder": [images],
        "A manifest": of_manifest,
        "With --where": [*of_manifest, "--where", "colour=colour 1"],
    }
    runs = {title: partial(seconds, *source) for title, source in sources.items()}
    alternating(runs, 1)  # The first search of a source also notes what it lists.
    table(f"Seconds of `vtssl search` among {count:,} images", alternating(runs, arguments.rounds))


def memory(folder: Path, arguments: argparse.Namespace) -> None:
    name, images, count = tiny_model(folder), folder / "images", arguments.count or 1_000_000
    # Links to one folder give every image a path of its own, without the minutes that a million files take.
    draw(folder / "real", IN_A_FOLDER)
    images.mkdir()
    for number in range(count // IN_A_FOLDER):
        (images / f"album-{number:04d}").symlink_to(folder / "real")
    assert fill_index(vtssl.load(name), images) == count
    run, size = in_fresh_process(one_search, name, images), count * WIDTH * 4 / 1e6
    figures = {
        "The embeddings, MB": size,
        "Peak of the process, MB": run["peak"],
        "Of that, Python, torch and the model, MB": run["before"],
        "Peak beyond the embeddings' size, MB": run["peak"] - size,
        "Seconds after loading": run["rest"],
    }
    table(f"A search of {count:,} images", {title: [value] for title, value in figures.items()})


def encoding(_: Path, arguments: argparse.Namespace) -> None:
    from transformers import AutoModel, AutoProcessor

    name, files = arguments.model or SIGLIP, image_files(arguments.images, warn=False)
    paths = [arguments.images / file for file, _ in itertools.islice(files, arguments.count or 64)]
    model = vtssl.load(name)
    processor, network = AutoProcessor.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    results = {}

    @torch.inference_mode()
    def theirs(paths: list[Path]) -> torch.Tensor:
        parts = []
        for start in range(0, len(paths), 32):
            images = [Image.open(path).convert("RGB") for path in paths[start : start + 32]]
            parts.append(network.get_image_features(**processor(images=images, return_tensors="pt")).pooler_output)
        return torch.nn.functional.normalize(torch.cat(parts))

    def ours(paths: list[Path]) -> torch.Tensor:
        return model.encode_images(paths, projected=True)

    def timed(encode: Callable[[list[Path]], torch.Tensor]) -> Callable[[], float]:
        def rate() -> float:
            started = time.perf_counter()
            results[encode] = encode(paths)
            return len(paths) / (time.perf_counter() - started)

        encode(paths[:2])
        return rate

    rates = alternating({"transformers": timed(theirs), "vtssl": timed(ours)}, arguments.rounds)
    print(f"\n| Images a second, of {len(paths)} | Best of {arguments.rounds} |\n|---|---|")
    print("\n".join(f"| {library} | {max(values):.2f} |" for library, values in rates.items()))
    print(f"\nThe embeddings differ by at most {(results[ours] - results[theirs]).abs().max():.1e}.")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (second, command, memory, encoding)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", help=f"default: a tiny one, or for encoding {SIGLIP}")
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="the photographs to encode")
    parser.add_argument("--count", type=int, help="the number of images (default: 10,000, 100,000, a million, or 64)")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.part == "encoding" and not arguments.images:
        parser.error("encoding needs --images")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VTSSL_CACHE"] = str(Path(folder, "cache"))
        parts[arguments.part](Path(folder), arguments)
