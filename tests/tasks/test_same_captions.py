"""What a text tower cannot tell apart, or cannot read."""

import json

import pytest
import transformers
from manifests import as_csv, png
from support import TINY_BERT, column, tiny

import vtssl

COLOURS = ["red", "green", "blue", "café"]
VARIANTS = {
    "case": str.title,
    "accents and spaces": lambda caption: caption.replace("é", "e").replace(" ", "  "),
    "what is cut off": lambda caption: f"{caption} with a tail",
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("bert"), "[PAD] [UNK] [CLS] [SEP] [MASK] a thing red green blue cafe"
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words.split())}).save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig(**TINY_BERT, vocab_size=11)).save_pretrained(folder)
    return {"text.name": folder, "text.pretrained": True, "text.vocabulary_size": None, "text.max_length": 5}


def manifest(folder, name, captions):
    for n in range(len(captions)):
        (folder / f"{n}.png").write_bytes(png(n))
    return as_csv(folder / name, [{"image": f"{n}.png", "caption": text} for n, text in enumerate(captions)])


def config(bert, source, out, changes=None):
    own = {"data.train": source, "data.val_share": 0, "train.batch_size": 8, "train.steps": 2, "text.dropout": 0.0}
    own["data.group_column"] = None  # Or equal captions would make a group, and their variants none.
    return tiny(
        None,
        out,
        bert | own | {"text.options": {"hidden_size": 16, "num_attention_heads": 2} | TINY_BERT} | (changes or {}),
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_captions_with_the_same_tokens_are_one_in_the_loss_and_in_retrieval(variant, bert, tmp_path):
    plain = [f"a {colour} thing" for colour in COLOURS]
    same = manifest(tmp_path, "same.csv", plain * 2)
    varied = manifest(tmp_path, "varied.csv", plain + list(map(VARIANTS[variant], plain)))
    run, other = (vtssl.pretrain(config(bert, source, tmp_path / source.stem)) for source in (same, varied))
    assert column(run, "loss") == column(other, "loss")
    on_training_images = ({"data.val": source, "data.allow_overlap": True} for source in (same, varied))
    first, second = (vtssl.evaluate(run, data, report=False)["retrieval"] for data in on_training_images)
    assert first["image_to_text_r5"] == 1
    assert {key for key in first if first[key] != second[key]} == {"data", "rows"}


@pytest.mark.parametrize("captions", [["a thing"] * 8, ["a thing", "A THING"] * 4, list("กขคงจฉชซ")])
def test_one_caption_for_all_is_said_to_leave_nothing_to_contrast(captions, bert, tmp_path, caplog):
    vtssl.pretrain(config(bert, manifest(tmp_path, "m.csv", captions), tmp_path / "run"))
    assert "there is nothing to contrast" in caplog.text


@pytest.mark.parametrize(
    ("foreign", "rows", "shares"), [("แมวดำ", 8, (100, 100)), ("chien noir", 2, (18, 25)), ("🐕", 1, (5, 12))]
)
def test_unknown_tokens_are_a_problem_with_their_share_and_a_remedy(
    foreign, rows, shares, bert, tmp_path, command, caplog
):
    source = manifest(tmp_path, "m.csv", [foreign] * rows + ["a red thing"] * (8 - rows))
    flags = ["--data.train", source, "--text.name", bert["text.name"], "--json"]
    (problem,) = json.loads(command("check-data", *flags).out)["problems"]
    assert problem["kind"] == "unknown_tokens"
    assert (
        "{}% of the tokens are unknown to the text tower, which cannot read {}%".format(*shares) in problem["message"]
    )
    vtssl.pretrain(config(bert, source, tmp_path / "run", {"text.max_length": 9}))
    assert problem["message"] in caplog.text
