"""Supervised training from scratch on a few labels of each class: the baseline for the probe with few labels."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.few_labels import places_in_class
from vtssl.seeds import stable_hash
from vtssl.storage.runs import Run
from vtssl.workflows.evaluate import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "run", type=Path, help="its data, image tower and draws of labels are used, but not its weights"
    )
    parser.add_argument("--labels", type=int, default=5, help="for each class (default: %(default)s)")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--test", help="also score this test set")
    given = parser.parse_args()
    like = Run(given.run).read_config()
    train = Splits(like.data, like.task.needs, labels=True).train
    settings = {"image.name": like.image.name, "image.pretrained": False, "data.image_size": like.data.image_size}
    settings |= {"train.steps": given.steps, "train.lr": given.lr, "train.validate_every": 10**6}
    settings |= {"data.val": like.data.val, "data.test": given.test, "train.precision": like.train.precision}
    found: dict[str, list[float]] = {"val": [], "test": []} if given.test else {"val": []}
    for draw in range(given.draws):
        places = places_in_class(train.label_matrix(train.classes), stable_hash(like.seed, "few", draw))
        rows = ({"image": str(image), "label": labels} for image, _, labels in train.select(places < given.labels))
        with tempfile.TemporaryDirectory() as folder:
            (manifest := Path(folder, "labelled.jsonl")).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            own = {"data.train": manifest, "out": Path(folder, "run"), "seed": draw}
            run = vtssl.pretrain(vtssl.Config.load("finetune", settings | own))
            for split, accuracies in found.items():
                accuracies.append(measure(Run(run, split), ["finetuned"], {})["finetuned"]["top1"])
    for split, accuracies in found.items():
        print(f"{split}: accuracy {statistics.fmean(accuracies):.3f} ({min(accuracies):.3f} to {max(accuracies):.3f})")


if __name__ == "__main__":
    main()
