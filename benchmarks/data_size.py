"""The preset `coco` against each fixed choice of what trains, on growing parts of a training set.

DATA is a folder with train.jsonl, val.jsonl and test.jsonl, whose rows have captions and a label. Validation chooses
each run's weights, and the test split is scored once.
"""

import argparse
import random
from pathlib import Path

import vtssl
from vtssl.runtime.allocator import restart_keeping_freed_memory

SMALL = {"image.name": "resnet18.a1_in1k", "text.name": "google/bert_uncased_L-2_H-128_A-2"}
SMALL |= {"data.image_size": 64, "head.dim": 128, "train.epochs": 5, "train.drop_wrong_pairs": False}
FIXED = {"augment.min_crop": 1.0, "augment.flip": False}
CHOICES = {
    "heads": FIXED | {"image.frozen": True, "text.frozen": True},
    "last blocks": FIXED | {"image.trainable_blocks": 3, "text.trainable_blocks": 4},
    "whole towers": {"image.trainable_blocks": None, "text.trainable_blocks": None},
    "default": {},
}


def cell(run: Path, settings: dict) -> str:
    vtssl.pretrain(vtssl.Config.load("coco", settings | {"out": run}))
    recall, probe = map(vtssl.evaluate(run, split="test", report=False).get, ("retrieval", "linear"))
    margin = (recall["mean_recall_high"] - recall["mean_recall_low"]) / 2
    return f"{100 * recall['mean_recall']:.1f} ± {100 * margin:.1f}, {100 * probe['top1']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 1000, 2000, 4000, 8000])
    parser.add_argument("--choices", nargs="+", choices=CHOICES, default=list(CHOICES))
    parser.add_argument("--image", default=SMALL["image.name"], help="default: %(default)s")
    parser.add_argument("--text", default=SMALL["text.name"], help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("data-size"), help="a folder for the runs, which resume")
    given = parser.parse_args()
    restart_keeping_freed_memory([])
    rows = (given.data / "train.jsonl").read_bytes().splitlines()
    random.Random(0).shuffle(rows)
    shared = SMALL | {"image.name": given.image, "text.name": given.text, "data.images": given.data}
    shared |= {f"data.{split}": given.data / f"{split}.jsonl" for split in ("val", "test")}
    given.out.mkdir(parents=True, exist_ok=True)
    print(f"Mean recall, and the probe's accuracy\n\n| Images | {' | '.join(given.choices)} |")
    print("|---" * (1 + len(given.choices)) + "|")
    for size in given.sizes:
        (manifest := given.out / f"{size}.jsonl").write_bytes(b"\n".join(rows[:size]))
        own = shared | {"data.train": manifest}
        cells = [cell(given.out / f"{size} {name}", own | CHOICES[name]) for name in given.choices]
        print(f"| {len(rows[:size]):,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
