"""The audit: how well it finds shuffled captions, whether training gains from that, and its time and memory.

python benchmarks/audit.py shuffled MANIFEST [--model NAME]
python benchmarks/audit.py leaving_out MANIFEST [--model NAME]
python benchmarks/audit.py size [--pairs 100000]
"""

import argparse
import hashlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measure import in_fresh_process, megabytes, table
from PIL import Image
from search import SIGLIP, WIDTH, tiny_model
from torch import nn
from torch.nn import functional as F

import vtssl
from vtssl.auditing.pairs import judge_pairs
from vtssl.auditing.samples import unit
from vtssl.auditing.spaces import Pairs
from vtssl.cli import main
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.gallery import standard_ranks
from vtssl.formats.csv_files import write_csv
from vtssl.inference.extraction import in_order
from vtssl.inference.gallery import Gallery, open_gallery
from vtssl.inference.index import image_embeddings, open_index, open_text_index, text_embeddings, text_keys
from vtssl.inference.keys import image_keys
from vtssl.settings.sections import Data


def pairs_of(manifest: str, name: str) -> Pairs:
    model, records = vtssl.load(name).embedder(), Splits(Data(train=manifest, val_share=0)).train
    gallery, texts = Gallery(manifest, [record.image for record in records]), list(dict.fromkeys(records.captions))
    number = {text: row for row, text in enumerate(texts)}
    return Pairs(
        in_order(image_embeddings(model, gallery, None), len(records)),
        in_order(text_embeddings(model, texts), len(texts)),
        np.arange(len(records)).repeat(records.caption_counts()),
        np.array([number[text] for text in records.captions]),
        records.first_in_group(),
    )


def shuffle(pairs: Pairs, seed: int, share: float = 0.2) -> tuple[Pairs, np.ndarray]:
    """A share of the pairs pass their captions on to each other. Returns a mask of those too."""
    moved = np.random.default_rng(seed).permutation(len(pairs.text_of))[: int(share * len(pairs.text_of))]
    text_of = pairs.text_of.copy()
    text_of[moved] = text_of[np.roll(moved, 1)]
    return pairs._replace(text_of=text_of), np.isin(np.arange(len(text_of)), moved)


def shuffled(arguments: argparse.Namespace) -> None:
    clean, figures = pairs_of(arguments.manifest, arguments.model), dict[str, list[float]]()
    for seed in arguments.seeds:
        pairs, is_moved = shuffle(clean, seed)
        found = judge_pairs(pairs, suggest=False)
        cosines = np.einsum("ij,ij->i", pairs.images[pairs.image_of], pairs.texts[pairs.text_of])
        for name, order in {"the audit": found.order, "the cosine": cosines.argsort()}.items():
            worst = is_moved[order[: is_moved.sum()]]
            figures.setdefault(f"Shuffled among the worst fifth by {name}", []).append(100 * worst.mean())
        figures.setdefault("The estimated share of wrong pairs", []).append(100 * found.share)
    figures["The same with none shuffled"] = [100 * judge_pairs(clean, suggest=False).share]
    table(f"Per cent, of {len(clean.text_of):,} pairs", figures)


def part(pairs: Pairs, keep: np.ndarray) -> Pairs:
    return pairs._replace(image_of=pairs.image_of[keep], text_of=pairs.text_of[keep])


def trained_recall(train: Pairs, val: Pairs, test: Pairs, seed: int) -> float:
    """Trains a residual head on each side. Returns the test's mean recall after the epoch that validates best."""
    torch.manual_seed(seed)
    sides = [torch.tensor(z - z.mean(axis=0)) for z in train[:2]]
    heads = nn.ModuleList(nn.Sequential(nn.Linear(z.shape[1], 64), nn.GELU(), nn.Linear(64, z.shape[1])) for z in sides)
    for head in heads:
        nn.init.zeros_(head[2].weight), nn.init.zeros_(head[2].bias)

    def embed(side: int, rows: np.ndarray) -> torch.Tensor:
        return F.normalize((z := sides[side][rows]) + heads[side](8 * z) / 8)

    @torch.no_grad()
    def recall(pairs: Pairs) -> float:
        (images, x), (texts, s) = (np.unique(rows, return_inverse=True) for rows in (pairs.image_of, pairs.text_of))
        ranks = standard_ranks(embed(0, images), embed(1, texts), torch.tensor(np.stack([x, s], axis=1)))
        return 100 * np.mean([(found < k).float().mean() for found in ranks.values() for k in (1, 5, 10)])

    optimiser, recalls = torch.optim.AdamW(heads.parameters(), 2e-3), []
    for _ in range(10):
        for rows in map(np.asarray, torch.randperm(len(train.image_of)).split(128)):
            scores = embed(0, train.image_of[rows]) @ embed(1, train.text_of[rows]).T / 0.07
            optimiser.zero_grad()
            sum(F.cross_entropy(own, torch.arange(len(rows))) for own in (scores, scores.T)).backward()
            optimiser.step()
        recalls.append((recall(val), recall(test)))
    return max(recalls, key=lambda own: own[0])[1]


def leaving_out(arguments: argparse.Namespace) -> None:
    """A quarter of the groups are the test, and a tenth validate. Only the training pairs are shuffled."""
    clean, figures = pairs_of(arguments.manifest, arguments.model), dict[str, list[float]]()
    for share, seed in itertools.product((0, 0.05, 0.2), arguments.seeds):
        draws = np.random.default_rng(seed).random(len(clean.images))[clean.groups[clean.image_of]]
        test, val = part(clean, draws < 0.25), part(clean, (draws >= 0.25) & (draws < 0.35))
        train = shuffle(part(clean, draws >= 0.35), seed, share)[0]
        kept = part(train, judge_pairs(train, suggest=False).wrong <= 0.5)
        before, after = (trained_recall(own, val, test, seed) for own in (train, kept))
        figures.setdefault(f"{share:.0%} shuffled, with all pairs", []).append(before)
        figures.setdefault(f"{share:.0%} shuffled, the gain without the likely wrong ones", []).append(after - before)
    table("Mean recall", figures)


def timed(*words: str) -> tuple[float, float]:
    started = time.perf_counter()
    assert main(["audit", *words]) == 0
    return time.perf_counter() - started, megabytes("VmHWM")


def size(arguments: argparse.Namespace) -> None:
    """Each pair has an image and a caption of its own. Embeddings as wide as SigLIP's are put into the cache."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng, count = Path(scratch), np.random.default_rng(0), arguments.pairs
        os.environ["VTSSL_CACHE"] = str(folder / "cache")
        rows = [
            {"image": f"{n}.bmp", "title": hashlib.md5(b"%d" % n).hexdigest(), "sku": n // 3, "label": n // 3 % 200}
            for n in range(count)
        ]
        for row in rows:
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(folder / row["image"])
        write_csv(manifest := folder / "pairs.csv", rows, list(rows[0]))
        model = vtssl.load(name := tiny_model(folder)).embedder()
        hidden, axes = rng.normal(size=(count, 32)).astype("f4"), rng.normal(size=(32, WIDTH)).astype("f4") / 6
        stores = {
            open_index(model): image_keys(open_gallery(manifest).images),
            open_text_index(model): text_keys([row["title"] for row in rows]),
        }
        for store, keys in stores.items():
            store.append(keys, unit(hidden @ axes + rng.standard_normal((count, WIDTH), "f4")))
        for title in ("The first audit, which reads each image to find copies", "A later one"):
            out = tempfile.mkdtemp(dir=folder)
            seconds, peak = in_fresh_process(timed, name, "--data.train", str(manifest), "--out", out)
            print(f"{title}: {seconds:.0f} s, {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    parts = {own.__name__: own for own in (shuffled, leaving_out, size)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("manifest", nargs="?")
    parser.add_argument("--model", default=SIGLIP)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 15))
    parser.add_argument("--pairs", type=int, default=100_000)
    given = parser.parse_args()
    parts[given.part](given)
