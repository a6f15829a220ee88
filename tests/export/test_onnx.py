import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from published import ALIGNED, pictures, save_open_clip_around
from support import python, tiny
from text_models import CAPTIONS, save_text_model

import vtssl
from vtssl.export.card import Smaller
from vtssl.export.tokenizer_json import plain_tokenizer
from vtssl.inference.standalone import Encoder
from vtssl.network.towers.resize import Resize
from vtssl.workflows.export import export

TEXTS = [
    "a red star",
    "A [SEP] beside 犬, and </s>",
    "star " * 300,
    "",
    "Men\u2019s \ufb01ne T-shirt &amp; cap",
    "\ud83d",
]

WITHOUT_TORCH = """
import json, sys
from vtssl.cli import main
import vtssl
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
assert vtssl.load("model").similarity([sys.argv[2]], ["a star"]).shape == (1, 1)
print(sorted({"torch", "transformers", "timm"} & sys.modules.keys()))
"""


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    export(trained, "onnx", folder := tmp_path_factory.mktemp("onnx") / "model")
    return folder


@pytest.fixture(scope="module")
def wide(scenes, tmp_path_factory):
    """Its layers are large enough to be quantised."""
    vit = {"channels": None, "stem_width": None, "depth": 2, "embed_dim": 96}
    text = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2}
    changes = {"image.name": "vit_tiny_patch16_224", "image.options": vit, "text.options": text, "head.dim": 32}
    return vtssl.pretrain(tiny(scenes, tmp_path_factory.mktemp("wide"), changes | {"train.steps": 30}))


def close(found, expected, atol=1e-4):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def table_of(folder):
    """The recall, the dimensions and the size in each row of the card."""
    rows = re.findall(r"^\| (.+?) \| ([\d.]+)% \| (\d+) \| ([\d.,]+) MB", (folder / "README.md").read_text(), re.M)
    return {name.split(",")[0]: [float(cell) for cell in cells] for name, *cells in rows}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*ALIGNED, "open_clip_around_bert"])
def test_an_aligned_model_exports_whole(kind, aligned, tmp_path):
    if kind in ALIGNED:
        source = aligned(kind)
    else:
        save_text_model(tmp_path / "bert", "bert")
        source = save_open_clip_around(str(tmp_path / "bert"), tmp_path / "source")
    export(source, "onnx", tmp_path / "out")
    model, ours, own_file = vtssl.load(source), vtssl.load(tmp_path / "out"), Encoder(tmp_path / "out")
    close(ours.similarity(pictures(), TEXTS, logits=True), model.similarity(pictures(), TEXTS, logits=True), 1e-3)
    for side, inputs in (("images", pictures()), ("texts", TEXTS)):
        for found, projected in zip(getattr(own_file, f"encode_{side}")(inputs), (False, True), strict=True):
            close(found, expected := getattr(model, f"encode_{side}")(inputs, projected=projected))
            close(getattr(ours, f"encode_{side}")(inputs, projected=projected), expected)


@pytest.mark.real_data
def test_siglips_own_tokenizer_becomes_a_tokenizer_json(real_data):
    from types import SimpleNamespace

    from vtssl.network.towers.tokenizer import Tokenizer, load_tokenizer

    tokenizer = Tokenizer(load_tokenizer("google/siglip-base-patch16-224"), 64, fixed_length=True)
    annotations = json.loads((real_data / "coco-mini/annotations/captions_val2017.json").read_text())["annotations"]
    texts = [*(entry["caption"] for entry in annotations), *TEXTS[:-1], "black/white <3 😀"]
    rows = plain_tokenizer(SimpleNamespace(tokenizer=tokenizer)).encode_batch(texts)
    assert [row.ids for row in rows] == tokenizer(texts)["input_ids"].tolist()


@given(
    st.integers(1, 200),
    st.integers(2, 200),
    st.sampled_from(["bilinear", "bicubic"]),
    st.sampled_from([None, 1.0, 0.875]),
    st.sampled_from(["pillow", "transformers"]),
)
def test_the_folders_file_resizes_as_vtssl_does(width, height, interpolation, crop, resizer):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width + 1, 3), dtype=np.uint8))
    resize, encoder = Resize(32, interpolation, crop, resizer), Encoder.__new__(Encoder)
    encoder.preprocessing = {"size": 32, "interpolation": interpolation}
    encoder.preprocessing |= {"crop": "centre", "short_side": resize.short_side} if crop else {}
    encoder.preprocessing |= {"resizer": resizer} if resizer != "pillow" else {}
    # Without AVX2, torchvision resizes in floats.
    is_exact = resizer == "pillow" or "AVX" in torch.backends.cpu.get_cpu_capability()
    close(encoder.pixels(image).astype(int), resize(image).numpy(), 0 if is_exact else 1)


def test_a_thin_image_is_not_enlarged_whole():
    encoder = Encoder.__new__(Encoder)
    encoder.preprocessing = {"size": 224, "interpolation": "bicubic", "crop": "centre", "short_side": 256}
    assert (encoder.pixels(Image.new("RGB", (2_000_000, 1), "red")) == [[[255]], [[0]], [[0]]]).all()


@pytest.mark.slow
def test_commands_take_the_folder_and_import_no_torch(exported, scenes, tmp_path):
    (tmp_path / "model").symlink_to(exported)
    images = ["model", "--images", str(scenes / "val2017")]
    commands = [
        ["search", *images, "a star", "--html", "found.html"],
        ["classify", *images, "--classes", "star,ring"],
        ["embed", *images, "--out", "vectors.parquet"],
    ]
    done = python("-c", WITHOUT_TORCH, json.dumps(commands), next((scenes / "val2017").iterdir()), cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "[]", done.stderr


def test_it_searches_and_classifies_as_its_run_does(own_run, scenes, tmp_path):
    vtssl.linear_eval(own_run)
    export(own_run, "onnx", tmp_path / "out")
    run, served, images = vtssl.load(own_run), vtssl.load(tmp_path / "out"), scenes / "val2017"
    for classes in (None, ["star", "ring"]):
        for found, expected in zip(served.predict(images, classes), run.predict(images, classes), strict=True):
            assert found["scores"] == pytest.approx(expected["scores"], abs=1e-3)
    assert served.classes == list(run.predict(images)[0]["scores"])
    found, expected = ([hit["score"] for hit in model.search("a star", images)] for model in (served, run))
    close(found, expected)
    assert served.embedder().index_name() == run.embedder().index_name()
    assert served.encode_texts([], projected=True).shape == (0, 8)
    for file in filter(lambda path: path.is_file(), (tmp_path / "out").rglob("*")):
        assert not any(str(path).encode() in file.read_bytes() for path in (scenes, vtssl.__path__[0])), file


def test_mistakes_with_the_folder_are_explained(exported, scenes, command, tmp_path):
    images = ["--images", scenes / "val2017", "a star"]
    for file in ("text.onnx", "tokenizer.json", "preprocessing.json", "vtssl.json"):
        shutil.copytree(exported, tmp_path / file)
        (tmp_path / file / file).write_text("{")
        assert "is damaged" in command("search", file, *images).err
    (tmp_path / "vtssl.json/vtssl.json").unlink()
    assert "Export its model again" in " ".join(command("search", "vtssl.json", *images).err.split())
    assert "on the CPU" in " ".join(command("search", exported, *images, "--device", "cuda").err.split())
    assert "is an ONNX export" in " ".join(command("caption", exported, *images[:2]).err.split())


@pytest.mark.slow
def test_int8_is_small_and_close_and_no_row_depends_on_its_batch(wide, scenes, command, tmp_path):
    assert command("export", wide, "--format", "onnx", "--int8", "--out", "int8").code == 0
    full, small, paths = vtssl.load(wide), vtssl.load("int8"), sorted((scenes / "val2017").iterdir())
    for side, inputs in (("images", paths), ("texts", CAPTIONS)):
        found = getattr(small, f"encode_{side}")(inputs, projected=True)
        assert 0.99 < (found * getattr(full, f"encode_{side}")(inputs, projected=True).numpy()).sum(axis=1).min() < 1
        close(getattr(small, f"encode_{side}")(inputs, projected=True, batch_size=1), found, 5e-3)
        close(getattr(Encoder("int8"), f"encode_{side}")(inputs).projected, found, 5e-3)
    assert (
        sum(file.stat().st_size for file in (tmp_path / "int8").glob("*.onnx"))
        < 0.4e6 * table_of(tmp_path / "int8")["the run"][2]
    )
    assert b"MatMulInteger" in (tmp_path / "int8/image.onnx").read_bytes()
    for name, is_same in (("identity", False), ("image_identity", True), ("index_name", False)):
        assert (getattr(small.embedder(), name)() == getattr(full.embedder(), name)()) == is_same


@pytest.mark.slow
def test_layers_stay_in_float_until_the_graph_is_close_enough(wide, command, monkeypatch, tmp_path):
    monkeypatch.setattr("vtssl.export.int8._CLOSE_ENOUGH", 1.1)
    done = command("export", wide, "--format", "onnx", "--int8", "--out", "int8")
    assert "computes 0 of its" in done.err
    assert b"MatMulInteger" not in (tmp_path / "int8/image.onnx").read_bytes()
    assert (tmp_path / "int8/image.onnx").stat().st_size < 0.5e6 * table_of(tmp_path / "int8")["the run"][2]


@pytest.mark.slow
def test_fewer_dimensions_are_scored_as_exported_and_a_loss_is_told(own_run, scenes, command, tmp_path):
    from vtssl.data.sources.splits import Splits
    from vtssl.evaluation.gallery import Pairing, standard_ranks
    from vtssl.settings.sections import Data

    vtssl.linear_eval(own_run)
    done = command("export", own_run, "--format", "onnx", "--dimensions", "2", "--out", "two")
    table, val, recalls = table_of(tmp_path / "two"), Splits(Data(root=str(scenes))).val, []
    rows, texts, pairs = Pairing.of(val, vtssl.load(own_run).text_tower.tokenizer)
    for model in map(vtssl.load, (own_run, "two")):
        x, s = model.encode_images(map(val.image, rows), projected=True), model.encode_texts(texts, projected=True)
        ranks = standard_ranks(torch.as_tensor(x), torch.as_tensor(s), pairs).values()
        recalls.append(100 * np.mean([(own < k).double().mean() for own in ranks for k in (1, 5, 10)]))
    assert [table["the run"][:2], table["this export"][:2]] == [
        [pytest.approx(own, abs=0.06), width] for own, width in zip(recalls, (8, 2), strict=True)
    ]
    is_loss = recalls[0] - recalls[1] > 1
    assert (
        ("it loses" in " ".join(done.err.split()))
        == ("export loses" in (tmp_path / "two/README.md").read_text())
        == is_loss
    )
    assert len(vtssl.load("two").search("a star", scenes / "val2017")) == 10
    assert vtssl.load("two").classes == list(vtssl.load(own_run).predict(scenes / "val2017")[0]["scores"])
    for name, inputs in (("encode_images", pictures()), ("encode_texts", texts)):
        close(getattr(Encoder("two"), name)(inputs).projected, getattr(vtssl.load("two"), name)(inputs, projected=True))


@pytest.mark.slow
def test_an_export_that_retrieves_worse_says_so(wide, command, monkeypatch, tmp_path):
    maps = {"image": torch.ones(4, 32), "text": torch.ones(4, 32)}
    monkeypatch.setattr("vtssl.workflows.shrinking.fit_maps", lambda *_: maps)
    done = command("export", wide, "--format", "onnx", "--dimensions", "4", "--out", "out")
    assert done.code == 0
    assert "it loses" in " ".join(done.err.split())
    assert "**This export loses" in (tmp_path / "out/README.md").read_text()


@pytest.mark.slow
def test_a_published_model_needs_data_and_records_what_was_fitted(aligned, scenes, command, tmp_path):
    words = ["export", aligned("clip"), "--format", "onnx", "--dimensions", "4", "--out", "out"]
    assert "--data.train" in command(*words).err
    assert not (tmp_path / "out").exists()
    assert command(*words, "--data.root", scenes).code == 0
    assert vtssl.load("out").encode_texts(["a"], projected=True).shape == (1, 4)
    assert (tmp_path / "out/trained-on.npz").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--format", "timm", "--int8"], "need --format onnx"),
        (["--format", "onnx", "--dimensions", "8"], "below the model's 8"),
        (["--format", "onnx", "--dimensions", "0"], "from 2"),
        (["--format", "onnx", "--data.train", "x.csv"], "no effect without"),
    ],
)
def test_wrong_options_are_refused(words, message, trained, command, tmp_path):
    done = command("export", trained, *words, "--out", "out")
    assert (done.code, message in " ".join(done.err.split()), list(tmp_path.iterdir())) == (2, True, [])


def test_one_tower_cannot_be_made_smaller(masked_run, tmp_path):
    with pytest.raises(vtssl.Error, match="need both towers"):
        export(masked_run, "onnx", tmp_path / "out", Smaller(int8=True))
