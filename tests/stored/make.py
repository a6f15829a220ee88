"""Writes what a release must keep opening: PYTHONPATH=tests/helpers python tests/stored/make.py tests/stored/version-N

Run it once, with the release that introduces a format version installed, and never write that folder again.
"""

import json
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from adapting import save_towers
from manifests import as_csv
from PIL import Image
from published import save_aligned
from stored_runs import HOME, TEXTS, as_indexed, pretrain_with_term, set_times

import vtssl
from vtssl.cli import main
from vtssl.data.scenes import draw_scenes
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data

SHORT = "--train.steps 6 --train.checkpoint_every 3 --train.batch_size 8 --train.precision fp32 --data.workers 0"
RESNET = "--image.name resnet10t --image.options {channels:~[4,4,4,8],stem_width:~4} --data.image_size 32"
BERT = (
    "--text.vocabulary_size 320 --text.dropout 0.1 --text.options.hidden_size 8 --text.options.intermediate_size 8 "
    "--text.options.num_hidden_layers 1 --text.options.num_attention_heads 2 --text.options.max_position_embeddings 64"
)
TINY = f"--config demo {RESNET} {BERT} --head.dim 4"
SCENES = "--data.train {home}/data"
COMMANDS = {
    "lora": f"--config adapt --init {{home}}/siglip {SCENES} --image.lora_rank 2 --text.lora_rank 2 --train.lr 0.03",
    "fitted": f"--config adapt-small --image.name {{home}}/towers/image --text.name {{home}}/towers/text {SCENES} "
    "--data.image_size 32 --head.dim 6 --image.trainable_blocks 1",
    "decoder": f"{TINY} {SCENES} --objective.forward 1 --decoder.options {{n_layer:~1,n_embd:~8,n_head:~2}}",
    # Six of its pictures are there twice, as a JPEG and as a PNG.
    "twins": f"{TINY} --data.train {{home}}/pictures/all.csv --data.val_share 0.4",
}
SWEEP = {"settings": {"data.train": f"{HOME}/data"}, "measure": ["retrieval.mean_recall"]}


def run(*words):
    assert main([str(word).replace("{home}", str(HOME)) for word in words]) == 0


def split_words(flags):
    return [word.replace("~", " ") for word in flags.split()]


def draw_data():
    draw_scenes(HOME / "scenes", train=24, val=10)
    run("prepare", "shards", "--data.root", HOME / "scenes", "--out", HOME / "data")
    for folder in ("images", "pictures"):
        (HOME / folder).mkdir()
    for file in sorted((HOME / "scenes/val2017").iterdir())[:3]:
        shutil.copy(file, HOME / "images")
    set_times(HOME / "images")
    rows = []
    for number, (image, captions, _) in enumerate(Splits(Data(root=str(HOME / "scenes"))).train):
        Image.open(image.file()).save(HOME / f"pictures/{number}.jpg", quality=90)
        rows.append({"image": f"{number}.jpg", "caption": captions[0]})
        if number < 6:
            Image.open(image.file()).save(HOME / f"pictures/{number}.png")
            rows.append({"image": f"{number}.png", "caption": captions[0]})
    as_csv(HOME / "pictures/all.csv", rows)
    save_aligned("siglip", HOME / "siglip")
    save_towers(HOME / "towers", HOME / "scenes")
    shutil.rmtree(HOME / "scenes")


def resume_version_1():
    """Returns the command of a run of version 1, after this release has finished it."""
    old = Path(__file__).with_name("version-1")
    shutil.copytree(old / "captions", HOME / "resumed", ignore=shutil.ignore_patterns("model", "eval"))
    shutil.copytree(old / "data", HOME / "data-1")
    config = HOME / "resumed/config.yaml"
    config.write_text(config.read_text().replace("/data\n", "/data-1\n").replace("/captions\n", "/resumed\n"))
    words = json.loads((old / "expected.json").read_text())["runs"]["captions"]["command"]
    words = [word.replace("/data", "/data-1").replace("/captions", "/resumed") for word in words]
    run("pretrain", *words)
    return words


def described(name, words):
    vtssl.evaluate(HOME / name, {"data.cache_gigabytes": 0}, report=False)
    model, inputs = vtssl.load(HOME / name), {"images": sorted((HOME / "images").iterdir()), "texts": TEXTS}
    features = {
        kind: [getattr(model, f"encode_{kind}")(rows, projected).tolist() for projected in (False, True)]
        for kind, rows in inputs.items()
    }
    shutil.rmtree(HOME / name / "checkpoints/step-00000006")
    return {"command": words, "features": features}


def indexed():
    libraries = {name: version(name) for name in ("pillow", "timm", "transformers")}
    with as_indexed(HOME, libraries), mock.patch.dict(os.environ, VTSSL_CACHE=str(HOME / "index")):
        return {"libraries": libraries, "found": vtssl.load(HOME / "lora").search(TEXTS[0], "images")}


def measured_sweep():
    settings = dict(zip(*[iter(split_words(f"{RESNET} {BERT} {SHORT}".replace("--", "")))] * 2, strict=True))
    settings["image.options"] = {"channels": [4, 4, 4, 8], "stem_width": 4}
    settings = {key: int(v) if ".options." in key else v for key, v in settings.items()} | {"preset": "demo"}
    (HOME / "sweep.yaml").write_text(json.dumps(SWEEP | {"settings": settings | SWEEP["settings"]}))
    run("sweep", HOME / "sweep.yaml", "--out", HOME / "sweep")
    (cell,) = (HOME / "sweep").glob("*/seed-0")
    shutil.rmtree(cell / "untrained")


if __name__ == "__main__":
    draw_data()
    commands = {name: split_words(f"{flags} {SHORT} --out {{home}}/{name}") for name, flags in COMMANDS.items()}
    for words in commands.values():
        run("pretrain", *words)
    commands["term"] = split_words(f"{TINY} {SCENES} {SHORT} --out {{home}}/term")
    pretrain_with_term([word.replace("{home}", str(HOME)) for word in commands["term"]])
    commands["resumed"] = resume_version_1()
    expected = {"runs": {name: described(name, words) for name, words in commands.items()}, "texts": TEXTS}
    expected["probe"] = [row["scores"] for row in vtssl.load(HOME / "fitted").predict(HOME / "images")]
    expected["index"] = indexed()
    measured_sweep()
    for path in [*HOME.rglob("*.lock"), *HOME.rglob("cache")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    (HOME / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.move(HOME, sys.argv[1])
