"""Writes the runs that a release must keep opening: python tests/stored/make.py tests/stored/version-N

Run it once, with the release that introduces a format version installed, and never write that folder again.
"""

import json
import shutil
import sys
from pathlib import Path

import vtssl
from vtssl.cli import main

# A run stores absolute paths, which the tests replace.
HOME = Path("/tmp/vtssl-stored")

SHORT = "--train.steps 6 --train.checkpoint_every 3 --train.batch_size 8 --train.precision fp32 --data.workers 0"
RESNET = "--image.name resnet10t --image.options {channels:~[4,4,4,8],stem_width:~4} --data.image_size 32"
BERT = (
    "--text.vocabulary_size 320 --text.dropout 0.1 --text.options.hidden_size 8 --text.options.intermediate_size 8 "
    "--text.options.num_hidden_layers 1 --text.options.num_attention_heads 2 --text.options.max_position_embeddings 64"
)
SCENES = "--data.train {home}/data"
COMMANDS = {
    "captions": f"--config demo {SCENES} {RESNET} {BERT} --head.dim 4 --augment.min_crop 0.7",
    "views": f"--config simclr {SCENES} {RESNET} --head.dim 4 --train.lr 0.1",
    "rotation": f"--config rotation {SCENES} {RESNET}",
    "mlm": f"--config mlm-small {SCENES} {BERT}",
    "classifier": f"--config finetune {SCENES} {RESNET} --image.pretrained false",
}
SWEEP = {
    "settings": {"preset": "omniglot", "data.root": "/data/omniglot", "train.epochs": 2},
    "measure": ["neighbours.top1"],
    "curve": [1],
}
TEXTS = ["a red star", "There is a blue ring near a green bar."]


def run(*words):
    assert main([str(word).replace("{home}", str(HOME)) for word in words]) == 0


if __name__ == "__main__":
    from vtssl.demo.scenes import draw_scenes
    from vtssl.settings.sweeps import read_sweep
    from vtssl.workflows.sweep import _identity

    draw_scenes(HOME / "scenes", train=24, val=10)
    run("prepare", "shards", "--data.root", HOME / "scenes", "--out", HOME / "data")
    shutil.copytree(HOME / "scenes/val2017", HOME / "images")
    shutil.rmtree(HOME / "scenes")
    expected = {"runs": {}}
    for name, flags in COMMANDS.items():
        words = [word.replace("~", " ") for word in f"{flags} {SHORT} --out {{home}}/{name}".split()]
        run("pretrain", *words)
        vtssl.evaluate(HOME / name, {"data.cache_gigabytes": 0}, report=False)
        model, inputs = vtssl.load(HOME / name), {"images": sorted((HOME / "images").iterdir())[:3], "texts": TEXTS}
        features = {
            kind: [getattr(model, f"encode_{kind}")(rows, projected).tolist() for projected in (False, True)]
            for kind, rows in inputs.items()
            if getattr(model, f"{kind[:-1]}_tower")
        }
        expected["runs"][name] = {"command": words, "features": features}
        shutil.rmtree(HOME / name / "checkpoints/step-00000006")
        (HOME / name / ".lock").unlink(missing_ok=True)
    for file in sorted((HOME / "images").iterdir())[3:]:
        file.unlink()
    (HOME / "sweep.yaml").write_text(json.dumps(SWEEP))
    (cell,) = read_sweep(str(HOME / "sweep.yaml"), {}, None, None).cells
    expected |= {"texts": TEXTS, "sweep": {"folder": cell.folder.as_posix(), "of": _identity(cell)}}
    (HOME / "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.move(HOME, sys.argv[1])
