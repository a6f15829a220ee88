import json
import re

import numpy as np
import pytest
from PIL import Image
from support import python, tiny, tiny_views
from text_models import BERT, save_text_model

import vtssl
from vtssl.workflows.export import export

TEXTS = ["a red star", "A [SEP] beside 犬, and a green ring near it", "star " * 300, "a", "two discs"]

# Runs the code of each model card in its folder.
WITHOUT_VTSSL = """
import json, os, sys
sys.modules["vtssl"] = None
cards, inputs = json.load(sys.stdin)
found = {}
for folder, code in cards.items():
    os.chdir(folder)
    exec(code, names := {})
    found[folder] = {name: [part.tolist() for part in names[name](inputs[name])] for name in inputs if name in names}
print(json.dumps(found))
"""


@pytest.fixture
def other_run(scenes, tmp_path):
    """Each choice that changes a card is made the other way."""
    save_text_model(tmp_path / "t5", "t5")
    text = {"name": tmp_path / "t5", "pretrained": True, "vocabulary_size": None, "options": dict.fromkeys(BERT)}
    vit = {"channels": None, "stem_width": None, "depth": 1, "embed_dim": 24}
    changes = {
        "image.name": "vit_tiny_patch16_224",
        "image.options": vit,
        "head.kind": "mlp",
        "head.shared": False,
        "text.pooling": "first",
    }
    return vtssl.pretrain(
        tiny(scenes, tmp_path / "run", changes | {f"text.{key}": value for key, value in text.items()})
    )


@pytest.mark.slow
def test_a_process_without_vtssl_reproduces_the_features_from_each_card(trained, other_run, scenes, drawings, tmp_path):
    paths = [str(path) for path in sorted((scenes / "val2017").iterdir())[:4]] + [str(tmp_path / "wide.jpg")]
    Image.open(paths[0]).resize((150, 70)).save(paths[-1])
    exports = {
        str(tmp_path / f"{run.name}-{kind}"): (run, kind)
        for run in (trained, other_run)
        for kind in ("timm", "transformers", "onnx")
    }
    bare = vtssl.pretrain(tiny(scenes, tmp_path / "bare", {"head.kind": "identity", "train.steps": 0}))
    exports |= {str(tmp_path / f"bare-{kind}"): (bare, kind) for kind in ("timm", "transformers")}
    exports[str(tmp_path / "conv4-onnx")] = (vtssl.pretrain(tiny_views(drawings, tmp_path / "conv4")), "onnx")
    for kind, message in {"timm": "Use --format onnx", "transformers": "no text tower"}.items():
        with pytest.raises(vtssl.Error, match=message):
            export(tmp_path / "conv4", kind, tmp_path / "refused")
    cards = {}
    for folder, (run, kind) in exports.items():
        export(run, kind, tmp_path / folder)
        card = (tmp_path / folder / "README.md").read_text()
        assert str(tmp_path) not in card
        cards[folder] = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    inputs = {"encode_images": paths, "encode_texts": TEXTS}
    done = python("-c", WITHOUT_VTSSL, input=json.dumps([cards, inputs]), env={"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert [len(functions) for functions in found.values()] == [1, 1, 2] * 2 + [1, 1, 1]
    for folder, functions in found.items():
        model = vtssl.load(exports[folder][0])
        for name, outputs in functions.items():
            for output, projected in zip(outputs, (False, True), strict=True):
                expected = getattr(model, name)(inputs[name], projected=projected)
                np.testing.assert_allclose(output, expected, rtol=0, atol=1e-4, err_msg=f"{folder} {name}")


def test_an_exported_tower_starts_another_run_and_is_never_overwritten(command, trained, scenes):
    flags = ["export", trained, "--format", "timm", "--out", "tower"]
    assert [command(*flags).code for _ in range(2)] == [0, 2]
    run = vtssl.pretrain(tiny(scenes, "run", {"image.name": "tower", "image.pretrained": True, "train.steps": 0}))
    paths = sorted((scenes / "val2017").iterdir())
    np.testing.assert_array_equal(vtssl.load(run).encode_images(paths), vtssl.load(trained).encode_images(paths))
