"""The classifier of `adapt` against tuned baselines, from a few labelled images of each class.

DATA is a folder with train.jsonl and test.jsonl. The features are encoded once, and `adapt`'s own choice of a
classifier runs on them. Each baseline is tuned in five folds of the same images.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from measure import table
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV

import vtssl
from vtssl.auditing.samples import unit
from vtssl.data.records import Records
from vtssl.data.sampling.portions import portion
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.classifiers import Examples, applied, choose_classifier
from vtssl.evaluation.features import image_features
from vtssl.network.cached import frozen_parts
from vtssl.runtime.devices import choose_device
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.settings.sections import Data
from vtssl.training.classes import names_layer

BASELINES = {
    "logistic regression": (LogisticRegression(max_iter=300), {"C": [1, 10, 100, 1000]}),
    "discriminant analysis": (LinearDiscriminantAnalysis(solver="lsqr"), {"shrinkage": [0.5, 0.8, 0.95]}),
}


def trial(train: Examples, test: Examples, names: np.ndarray, shots: int, seed: int) -> dict[str, float]:
    generator, truth = np.random.default_rng(seed), test.labels.argmax(axis=1)
    rows = np.concatenate([generator.permutation(np.flatnonzero(own))[:shots] for own in train.labels.T])
    few, classes = train.at(rows), np.arange(train.labels.shape[1])

    def fitted(known: np.ndarray) -> object:
        own = few.at(few.labels[:, known].any(axis=1))
        examples = Examples(own.x, own.labels[:, known])
        return choose_classifier(examples, np.arange(len(own.x)), names[:, known], list(map(str, known)), True).probe

    found = {"adapt": fitted(classes).logits(test.x).argmax(axis=1), "class names": applied(names, test.x).argmax(1)}
    for name, (model, grid) in BASELINES.items():
        search = GridSearchCV(model, grid, scoring="balanced_accuracy", cv=min(5, shots))
        found[name] = search.fit(few.x, few.labels.argmax(axis=1)).predict(test.x)
    figures = {f"balanced accuracy of {name}": balanced_accuracy_score(truth, own) for name, own in found.items()}
    known = np.sort(generator.permutation(classes)[: round(len(classes) * 2 / 3)])
    if limits := fitted(known).limits:
        passes, is_known = limits.scores(test.x).max(axis=1) >= limits.floor, np.isin(truth, known)
        figures |= {"known images kept": passes[is_known].mean(), "others rejected": 1 - passes[~is_known].mean()}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--shots", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", default=vtssl.Config.load("adapt").init)
    parser.add_argument("--cache", type=Path, default=Path("few-shots-cache"), help="a folder for the features")
    given = parser.parse_args()
    splits = Splits(Data(train=str(given.data / "train.jsonl"), test=str(given.data / "test.jsonl"), val_share=0))
    model, config = vtssl.load(given.model, device := choose_device("auto")), vtssl.Config.load("adapt")
    frozen = config.changed({"image.frozen": True})
    tower = frozen_parts(model, frozen, given.cache, choose_precision("auto", device), config)["image"]
    most, every = max(given.shots), splits.train.classes
    classes = [name for name, count in zip(every, splits.train.class_counts(), strict=True) if count >= most]

    def encoded(records: Records, each: int | None = None) -> tuple[Examples, object]:
        columns = list(dict.fromkeys([*classes, *every, *records.classes]))
        records = records.select(records.label_matrix(columns)[:, : len(classes)].any(axis=1))
        records, z, _ = image_features(
            model, tower, portion(records, each and each * len(classes), None, True), ALONE, 0
        )
        return Examples(unit(z.numpy()), records.label_matrix(columns)[:, : len(classes)]), z

    (train, z), (test, _) = encoded(splits.train, most * 3 // 2), encoded(splits.test)
    names = names_layer(model, classes, config.probe.prompt, z)
    for shots in given.shots:
        figures = defaultdict(list)
        for seed in range(given.seeds):
            for name, value in trial(train, test, names, shots, seed).items():
                figures[name].append(100 * value)
        table(f"{len(classes)} classes with {shots} images each, %", figures)


if __name__ == "__main__":
    main()
