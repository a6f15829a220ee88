"""Text towers compared on retrieval, with ResNet50 frozen.

The unpaired text is a corpus of your choice together with the training captions. Each small tower's rate is chosen on a
held-out fifth of the training images.
"""

import argparse
import statistics
from pathlib import Path

import vtssl
from vtssl.cli import main
from vtssl.data.sources.splits import Splits
from vtssl.storage.runs import Run
from vtssl.workflows.evaluate import measure

TUNING = {"data.val_share": 0.2}


def write_corpus(given: argparse.Namespace) -> Path:
    """Without the captions on which the rates are chosen."""
    sources = ({"data.train": given.text}, {"data.root": given.coco} | TUNING)
    configs = (vtssl.Config.load("mlm", source) for source in sources)
    splits = (Splits(config.data, config.task.needs).train for config in configs)
    corpus = given.out / "corpus.txt"
    corpus.write_text("\n\n".join("\n".join(record.captions) for records in splits for record in records), "utf-8")
    return corpus


def recalls(given: argparse.Namespace, folder: str, settings: dict) -> list[float]:
    shared = {"data.root": given.coco, "data.cache": given.out / "cache", "out": given.out / folder}
    shared |= {"image.frozen": True, "text.frozen": True, "augment.min_crop": 1, "augment.flip": False}
    shared |= {"train.epochs": given.epochs, "train.validate_every": given.epochs}
    run = vtssl.pretrain(vtssl.Config.load(given.config, shared | settings))
    found = measure(Run(run), ["retrieval"], {})["retrieval"]
    return [found[f"text_to_image_r{k}"] for k in (1, 5, 10)]


def report(given: argparse.Namespace, title: str, name: str, settings: dict) -> None:
    runs = [recalls(given, f"{name}-seed-{seed}", settings | {"seed": seed}) for seed in range(given.seeds)]
    found = zip(*runs, strict=True)
    cells = (f"{statistics.fmean(own):.3f} ({min(own):.3f} to {max(own):.3f})" for own in found)
    print(f"| {title} | {settings.get('text.lr_scale', 'frozen')} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", help="a folder in COCO's layout")
    parser.add_argument("text", help="any source of text")
    parser.add_argument("out", type=Path, help="a folder for the runs; repeat the command to resume")
    parser.add_argument("--config", default="coco-paper", help="the image tower and the last row's text tower")
    parser.add_argument("--small", default="mlm-small", metavar="CONFIG", help="the small BERT and its pretraining")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.3, 1, 3, 10], help="values of text.lr_scale")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    corpus, vectors = {"data.train": write_corpus(given)}, given.out / "words.vec"
    if not vectors.exists():
        main(["word2vec", "--data.train", str(corpus["data.train"]), "--epochs", "20", "--out", str(vectors)])
    scratch = vtssl.pretrain(vtssl.Config.load(given.small, corpus | {"out": given.out / "scratch", "train.steps": 0}))
    masked = vtssl.pretrain(vtssl.Config.load(given.small, corpus | {"out": given.out / "mlm"}))
    print("| Text tower | `text.lr_scale` | Recall at 1 | at 5 | at 10 |\n" + "|---" * 5 + "|")
    for title, start in {"word vectors": vectors, "small BERT, from scratch": scratch, "after `mlm`": masked}.items():
        tried = [{"text.name": start, "text.frozen": False, "text.lr_scale": rate} for rate in given.rates]
        held_out = [recalls(given, f"{start.stem}-rate-{each['text.lr_scale']}", each | TUNING)[1] for each in tried]
        report(given, title, start.stem, tried[held_out.index(max(held_out))])
    report(given, "BERT-base", "bert-base", {})
