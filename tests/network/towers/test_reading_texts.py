"""Texts reach a published tower as it was trained on them, and are read to their end."""

import json
import shutil
import string

import pytest
import torch
import transformers
from published import pictures, shaken
from support import edit_json, save_model, tiny
from text_models import BERT, CAPTIONS
from tokenizers import normalizers

import vtssl
from vtssl.network.towers.base import tower_type
from vtssl.settings.sections import Text
from vtssl.workflows.export import export

CASES = ["a red bus", "A Red Bus", "A RED BUS"]
ENDINGS = ["zorb mug", "zorb lamp"]


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected, atol=1e-4, rtol=0)


def distinct(rows):
    return 1 + sum(not torch.allclose(row, rows[0], atol=1e-5) for row in rows[1:])


def numbered(*pieces):
    return {piece: number for number, piece in enumerate(pieces)}


def with_tokenizer(model, tokenizer, folder):
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("tokenizer*"))
    tokenizer.save_pretrained(folder)
    return folder


def siglip_with_gemma(aligned, folder, **options):
    """Laid out as the SigLIP 2 models of a fixed size are."""
    pieces = numbered("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters)
    options |= {"model_input_names": ["input_ids"], "padding_side": "right", "add_eos_token": True}
    return with_tokenizer(aligned("siglip"), transformers.GemmaTokenizer(pieces, [], **options), folder)


def sentence_model(kind, folder, lower=True):
    """A cased tokenizer, of which sentence-transformers' own settings ask for lower case."""
    letters = string.ascii_letters
    if kind == "bert":
        pieces = numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{one}" for one in letters))
        tokenizer = transformers.BertTokenizer(pieces, do_lower_case=False)
    else:
        tokenizer = transformers.Qwen2Tokenizer(numbered("<|endoftext|>", "Ġ", *letters), [])
    if kind == "python":
        kind, tokenizer = "bert", transformers.ByT5Tokenizer()
    options = BERT | {"vocab_size": len(tokenizer), "num_key_value_heads": 2}
    shaken(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": lower}))
    return folder


def with_text(name, scenes, out, changes=None):
    own = {"name": name, "pretrained": True, "vocabulary_size": None, "options": dict.fromkeys(BERT)} | (changes or {})
    return vtssl.pretrain(tiny(scenes, out, {f"text.{key}": value for key, value in own.items()} | {"train.steps": 1}))


def with_init(name, scenes, out):
    settings = {"init": name, "data.root": scenes, "out": out, "train.batch_size": 8, "data.workers": 0}
    return vtssl.pretrain(vtssl.Config.load("coco", settings | {"train.steps": 1}))


def assert_exports_agree(run, kinds, texts, tmp_path, monkeypatch):
    """Each export is read by its own library, with the code of its card."""
    model = vtssl.load(run)
    pictures()[0].save(picture := tmp_path / "picture.png")
    for kind in kinds:
        export(run, kind, tmp_path / kind)
        monkeypatch.chdir(tmp_path / kind)
        exec((tmp_path / kind / "README.md").read_text().split("```python")[1].split("```")[0], card := {})
        if "similarity" in card:
            close(card["similarity"]([picture], texts), model.similarity([picture], texts))
        else:
            close(card["encode_texts"](texts)[1], model.encode_texts(texts, projected=True))


def test_siglip_2_gets_lower_case_in_a_run_and_in_its_exports(aligned, scenes, tmp_path, monkeypatch):
    folder = siglip_with_gemma(aligned, tmp_path / "model", do_lower_case=True)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(CASES[:1] * 3, padding="max_length", max_length=64)
    run = with_init(folder, scenes, tmp_path / "run")
    for name in (folder, run, with_text(folder, scenes, tmp_path / "half")):
        assert vtssl.load(name).tokenize(CASES)["input_ids"].tolist() == theirs["input_ids"]
    assert_exports_agree(run, ["original", "sentence-transformers"], CASES, tmp_path, monkeypatch)


def test_a_run_that_was_saved_with_the_tokenizer_as_it_came_gets_lower_case(aligned, tmp_path):
    folder = siglip_with_gemma(aligned, tmp_path / "model", do_lower_case=True)
    save_model(vtssl.load(folder), tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path / "saved/text")
    assert distinct(vtssl.load(tmp_path / "saved").encode_texts(CASES)) == 1


def test_a_tokenizer_whose_class_drops_its_lowercase_step_gets_it_back(scenes, tmp_path):
    folder = sentence_model("bert", tmp_path / "model", lower=False)
    run = with_text(folder, scenes, tmp_path / "run")
    assert distinct((cased := vtssl.load(run)).encode_texts(CASES)) == 3
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), backend.normalizer])
    tokenizer.save_pretrained(run / "model/text")
    assert distinct((lower := vtssl.load(run)).encode_texts(CASES)) == 1
    assert lower.text_tower.identity() != cased.text_tower.identity()


@pytest.mark.parametrize("options", [{}, {"do_lower_case": False}])
def test_a_cased_tokenizer_stays_cased(options, aligned, tmp_path):
    save_model(vtssl.load(siglip_with_gemma(aligned, tmp_path / "model", **options)), tmp_path / "saved")
    assert distinct(vtssl.load(tmp_path / "saved").encode_texts(CASES)) == 3


@pytest.mark.parametrize(
    ("kind", "formats"),
    [
        ("bert", ["transformers", "sentence-transformers", "onnx"]),
        ("qwen2", ["transformers", "sentence-transformers"]),
        ("python", ["transformers"]),
    ],
)
def test_a_sentence_models_lower_case_outlives_saving_and_export(kind, formats, scenes, tmp_path, monkeypatch):
    run = with_text(sentence_model(kind, tmp_path / "model"), scenes, tmp_path / "run")
    assert distinct(vtssl.load(run).encode_texts(CASES)) == 1
    assert_exports_agree(run, formats, CASES, tmp_path, monkeypatch)


def test_words_are_counted_and_known_in_lower_case(tmp_path):
    config = vtssl.Config(text=Text(name=str(folder := sentence_model("bert", tmp_path))))
    edit_json(
        folder / "tokenizer.json", lambda file: file["model"]["vocab"].update({"é": file["model"]["vocab"].pop("Z")})
    )
    tokenizer = tower_type("text", config).build_tokenizer(config, [])
    assert tokenizer.knows("Zebra")
    assert tokenizer.count(["Zebra"]) == tokenizer.count(["zebra"])


def clip_like_openais(aligned, folder, added=()):
    """Its end token comes last in the vocabulary, and its configuration calls that token 2."""
    letters = string.ascii_lowercase
    pieces = numbered(*letters, *(f"{one}</w>" for one in letters), "<|startoftext|>", "<|endoftext|>")
    (tokenizer := transformers.CLIPTokenizer(pieces, [])).add_tokens(list(added))
    with_tokenizer(aligned("clip"), tokenizer, folder)
    edit_json(folder / "config.json", lambda config: config["text_config"].update(eos_token_id=2))
    return folder


def test_a_clip_reads_on_after_an_added_token(aligned, scenes, tmp_path, monkeypatch):
    folder = clip_like_openais(aligned, tmp_path / "model", ["zorb"])
    model = vtssl.load(folder)
    tokens = model.tokenize(ENDINGS)
    states = transformers.AutoModel.from_pretrained(folder).text_model(**tokens).last_hidden_state.detach()
    close(model.encode_texts(ENDINGS), states[range(2), tokens["attention_mask"].sum(dim=1) - 1])
    assert distinct(vtssl.load(with_text(folder, scenes, tmp_path / "half")).encode_texts(ENDINGS)) == 2

    run = with_init(folder, scenes, tmp_path / "run")
    # As in a run that stored the configuration as it came.
    edit_json(run / "model/text/config.json", lambda config: config.update(eos_token_id=2))
    edit_json(run / "model/model.json", lambda about: about["origin"]["config"]["text_config"].update(eos_token_id=2))
    assert distinct(vtssl.load(run).encode_texts(ENDINGS)) == 2
    assert_exports_agree(run, ["original", "sentence-transformers", "onnx"], ENDINGS, tmp_path, monkeypatch)


def test_a_clip_with_no_added_token_keeps_its_configuration(aligned, tmp_path):
    assert vtssl.load(clip_like_openais(aligned, tmp_path / "model")).text_tower.network_config.eos_token_id == 2


def test_a_clip_with_a_learned_vocabulary_reads_to_the_end(aligned):
    config = vtssl.Config(text=Text(name=str(aligned("clip")), pretrained=False, vocabulary_size=400))
    tower = tower_type("text", config).build(config, CAPTIONS)
    assert distinct(tower(tower.tokenizer(["beach x", "beach y", "beach z"]))) == 3
