"""Small settings, files and servers that several test modules use."""

import json
import os
import re
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import yaml
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import vtssl
from vtssl.network.files import begin_saving, saved_weights

ROOT = Path(__file__).parents[2]

TINY = {
    "data.image_size": 32,
    "image.options": {"channels": [8, 8, 16, 16], "stem_width": 8},
    "text.vocabulary_size": 400,
    "text.options": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1},
    "head.dim": 8,
    "train.batch_size": 16,
    "train.steps": 4,
}
SMALL = {"train.batch_size": 2, "train.steps": None, "train.epochs": 1, "data.workers": 0}


def tiny(root, out, changes=None):
    data = {} if root is None else {"data.root": root}
    return vtssl.Config.load("demo", TINY | data | {"out": out} | (changes or {}))


TINY_VIEWS = {
    "image.options": {"channels": 4, "features": 8},
    "data.image_size": 14,
    "train.batch_size": 8,
    "train.steps": 4,
    "train.precision": "fp32",
    "data.workers": 0,
}


def tiny_views(root, out, changes=None):
    """Image-image pairs, where `tiny` has captions."""
    return vtssl.Config.load("omniglot", TINY_VIEWS | {"data.root": root, "out": out} | (changes or {}))


def draw_characters(folder, numbers):
    for number in numbers:
        rng, character = np.random.default_rng(number), folder / f"alphabet{number // 3}/character{number % 3}"
        character.mkdir(parents=True)
        stroke = rng.uniform(15, 90, size=10)
        for drawing in range(7):
            image = Image.new("1", (105, 105), 1)
            ImageDraw.Draw(image).line((stroke + rng.normal(0, 4, size=10)).tolist(), fill=0, width=4)
            image.save(character / f"{number:04d}_{drawing:02d}.png")


def settings_file(config, path):
    path.write_text(yaml.safe_dump(config.flat()))
    return str(path)


def save_model(model, folder):
    begin_saving(model, saved_weights(model), folder, 0)()


def weights(run):
    return load_file(Path(run) / "model" / "model.safetensors")


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def column(run, name):
    return [row[name] for row in metrics(run)]


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=600, **options)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


class Files(SimpleHTTPRequestHandler):
    """Serves a folder, with ranges. `server.cut[name]` ends that file's next response after so many bytes."""

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        start = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if self.server.ranges else None
        self.server.requests.append((path.name, int(start[1]) if start else 0))
        while self.server.stalls():
            time.sleep(0.1)
        if not path.is_file():
            return self.send_error(404)
        body = path.read_bytes()[int(start[1]) if start else 0 : int(start[2]) + 1 if start and start[2] else None]
        self.server.sent[path.suffix] += len(body)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body[: self.server.cut.pop(path.name, None)])

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=str(folder))) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.sent, server.cut, server.ranges = [], Counter(), {}, True
        server.stalls = bool
        server.handle_error = lambda *_: None  # A client may hang up in the middle of a file.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.stalls = bool
        server.shutdown()


TINY_BERT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SCRATCH_TEXT = {"text.name": "bert", "text.pretrained": False, "text.vocabulary_size": 400, "text.dropout": 0.0}
_SCRATCH_IMAGE = {"image.name": "resnet10t", "image.pretrained": False, "data.image_size": 32}
_ONE_TOWER = {
    "mlm": _SCRATCH_TEXT | {"text.options": TINY_BERT},
    "causal-lm": _SCRATCH_TEXT | {"text.name": "gpt2", "text.options": {"n_embd": 16, "n_layer": 1, "n_head": 2}},
    "rotation": _SCRATCH_IMAGE | {"image.options": TINY["image.options"]},
    "finetune": _SCRATCH_IMAGE | {"image.options": TINY["image.options"]},
    "finetune-text": _SCRATCH_TEXT | {"text.options": TINY_BERT},
}


def one_tower(preset, source, out, changes=None):
    small = {"train.batch_size": 16, "train.steps": 4, "train.lr": 0.01, "train.precision": "fp32", "data.workers": 0}
    data = {} if source is None else {"data.train": source}
    return vtssl.Config.load(preset, _ONE_TOWER[preset] | small | data | {"out": out} | (changes or {}))


SOUNDS = {"dog": "barks", "cat": "purrs", "cow": "moos", "owl": "hoots"}


def stories(count):
    """Documents of three sentences about one animal, under its name."""
    rng = np.random.default_rng(0)
    for number in range(count):
        animal, place = str(rng.choice(list(SOUNDS))), rng.choice(["barn", "field", "yard"])
        yield (
            animal,
            [f"first a {animal} enters {place} {number}", f"then the {animal} {SOUNDS[animal]}", "at last it sleeps"],
        )


@contextmanager
def full_disk(most_bytes):
    """A limit on the size of files fails a write halfway. Python would keep cut bytecode, and fail on it later."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
