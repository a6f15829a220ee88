"""After any sequence of commands, each figure is that of today's weights, on images that they never trained on."""

import html
import json
import random
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from photos import adapted, manifest, photo

import vtssl
from vtssl.errors import InputError
from vtssl.evaluation.retrieval import Retrieval
from vtssl.training.loop import Trainer

SETS = {"a": range(40), "b": range(25, 65), "c": range(50, 80), "d": [*range(8), *range(75, 95)]}


class World:
    """It keeps its own account of the picture that each file shows, and of those that each model has trained on."""

    def __init__(self, seed, start, folder, command, patch):
        self.rng, self.folder, self.command, self.checked = random.Random(seed), folder, command, Counter()
        self.files = {name: manifest(folder / f"{name}.csv", numbers) for name, numbers in SETS.items()}
        self.shows = {f"photos/{number}.png": number for numbers in SETS.values() for number in numbers}
        self.start, self.mine = start, shutil.copytree(start, folder / "mine")
        self.trained, self.commands, self.scored = {self.mine: set()}, {}, []
        train, score = Trainer.train, Retrieval.run

        def training(trainer):
            self.trained[Path(trainer.config.out)] |= {self.shows[name] for name in trainer.data.sampler.records.names}
            train(trainer)

        def scoring(retrieval, context):
            self.scored.append((context.val.source, {row.image.name: row.captions[0] for row in context.val}))
            return score(retrieval, context)

        patch.setattr(Trainer, "train", training)
        patch.setattr(Retrieval, "run", scoring)

    def train(self, init=None):
        run, (train, val) = self.folder / f"run-{self.rng.random()}", self.rng.sample(list(self.files.values()), 2)
        own = {"data.train": train} | self.rng.choice([{"data.val": val}, {"data.val_share": 0.4}])
        self.trained[run] = set(self.trained[init]) if init else set()
        try:
            self.commands[adapted(init or self.start, run, own)] = init or self.start, own | {"train.steps": 3}
        except InputError as error:
            assert "too few" in str(error)
            del self.trained[run]

    def init(self):
        self.train(self.rng.choice(list(self.trained)))

    def extend(self):
        init, own = self.commands[run := self.rng.choice(list(self.commands))]
        own["train.steps"] += 3
        try:
            adapted(init, run, own)
        except InputError as error:
            assert re.search("have changed|too few", str(error))

    def change_images(self):
        """Some files get a new picture, and some a smaller copy of another file's."""
        for name in self.rng.sample(list(self.shows), 6):
            is_copy = self.rng.random() < 0.3
            self.shows[name] = self.rng.choice(list(self.shows.values())) if is_copy else self.rng.randrange(100, 10**6)
            photo(self.shows[name]).resize((72, 48) if is_copy else (96, 64)).save(self.folder / name)

    def replace_model(self):
        run = self.rng.choice(list(self.commands))
        shutil.rmtree(self.mine)
        assert self.command("export", run, "--format", "original", "--out", self.mine).code == 0
        self.trained[self.mine] = set(self.trained[run])

    def evaluate(self):
        model = self.rng.choice(list(self.trained))
        data = {"data.val": self.rng.choice(list(self.files.values()))}
        try:
            result = vtssl.evaluate(model, data if model == self.mine or self.rng.random() < 0.5 else {})["retrieval"]
        except InputError as error:
            assert "too few" in str(error)
        else:
            assert pytest.approx(result["mean_recall"]) in self.fresh(model, [model], result["data"])
            self.checked["evaluate"] += 1

    def compare(self):
        models = [run := self.rng.choice(list(self.commands)), self.rng.choice([m for m in self.trained if m != run])]
        data = ["--data.val", self.rng.choice(list(self.files.values()))] if self.rng.random() < 0.5 else []
        done = self.command("compare", *models, *data, "--json")
        assert done.code == 0 or re.search("too few|No other run has a result", done.err)
        for row in (row for row in json.loads(done.out or "[]") if row["metric"] == "mean_recall"):
            for model, cell in zip(models, row["runs"], strict=True):
                assert pytest.approx(cell["value"]) in self.fresh(model, models, row["data"])
                self.checked["compare"] += 1

    def report(self):
        run = self.rng.choice(list(self.commands))
        assert self.command("report", run).code == 0
        pattern = r"From ([^<]*)\.</caption>.*?Mean of the standard recalls.*?<b>([\d.]+)</b>"
        for data, value in re.findall(pattern, (run / "report.html").read_text(), re.DOTALL):
            assert pytest.approx(float(value), abs=6e-4) in self.fresh(run, [run], html.unescape(data))
            self.checked["report"] += 1

    def fresh(self, model, models, data):
        """The recall of today's files, for each choice among them that was ever scored and that none trained on."""
        trained, loaded = set().union(*map(self.trained.get, models)), vtssl.load(model)
        choices = {tuple(rows.items()) for source, rows in self.scored if Path(source).name == Path(data).name}
        clean = [rows for rows in choices if trained.isdisjoint(self.shows[name] for name, _ in rows)]
        return [self.mean_recall(loaded, *zip(*rows, strict=True)) for rows in clean]

    def mean_recall(self, model, names, captions):
        pictures = [self.shows[name] for name in names]
        first = sorted({pictures.index(picture) for picture in pictures})
        scores = model.similarity([self.folder / names[row] for row in first], captions).numpy()
        right = np.equal.outer([pictures[row] for row in first], pictures)
        ranks = [
            (own > np.where(mask, own, -np.inf).max(axis=1, keepdims=True)).sum(axis=1)
            for own, mask in ((scores, right), (scores.T, right.T))
        ]
        return float(np.mean([(rank < k).mean() for rank in ranks for k in (1, 5, 10)]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_every_figure_equals_a_fresh_one_on_unseen_images(seed, aligned, command, monkeypatch, tmp_path):
    world = World(seed, aligned("siglip"), tmp_path, command, monkeypatch)
    world.train()
    actions = ["train", "init", "extend", "replace_model", *["change_images", "evaluate", "compare", "report"] * 2]
    for action in [action for _ in range(2) for action in world.rng.sample(actions, len(actions))]:
        getattr(world, action)()
    assert world.checked["evaluate"] and world.checked["compare"]
