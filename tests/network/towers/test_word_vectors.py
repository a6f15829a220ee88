import contextlib
import re

import numpy as np
import pytest
import torch
from gensim.models import KeyedVectors
from support import one_tower, tiny

import vtssl
from vtssl.errors import InputError

VECTORS = {
    "she": (1, 0, 2),
    "he": (-1, 0, 2),
    "queen": (1, 1, 2),
    "king": (-1, 1, 2),
    "star": (0, -3, 1),
    "red": (0, 0, -1),
}


@pytest.fixture
def vectors(tmp_path):
    lines = [f"{len(VECTORS)} 3", *(f"{word} {x} {y} {z}" for word, (x, y, z) in VECTORS.items())]
    (tmp_path / "words.vec").write_text("\n".join(lines) + "\n")
    return tmp_path / "words.vec"


@pytest.fixture
def alone(vectors, labelled_texts, tmp_path):
    return vtssl.pretrain(
        one_tower("finetune-text", labelled_texts, tmp_path / "run", {"text.name": vectors, "train.steps": 0})
    )


def test_the_tower_averages_the_words_that_it_knows(alone, vectors):
    vectors.unlink()
    found = vtssl.load(alone).encode_texts(["She, the QUEEN!", "red", "nothing known", "", "[NO WORD] red"])
    torch.testing.assert_close(found, torch.tensor([[1, 0.5, 2], [0, 0, -1], [0, 0, 0], [0, 0, 0], [0, 0, -1]]))


def test_lean_is_the_cosine_from_the_middle_of_the_direction(alone, command):
    lean = vtssl.evaluate(alone, {"probe.words": "she, king,star , unheard,"})["lean"]
    assert [lean[f"lean/{word}"] for word in ("she", "king", "star")] == pytest.approx([1, -(0.5**0.5), 0])
    assert lean["lean/unheard"] is None
    assert "Bias of words" in (alone / "report.html").read_text()
    assert "+1.000" in command("evaluate", alone, "--probe.words", "he", "--probe.direction", "he\u2212she").out
    for direction, message in {"she": "two words", "she - it": "'it'", "he - he": "same features"}.items():
        with pytest.raises(InputError, match=message):
            vtssl.evaluate(alone, {"probe.words": "king", "probe.direction": direction})


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.slow
def test_they_align_with_images_and_export(frozen, vectors, scenes, command, tmp_path):
    run = vtssl.pretrain(tiny(scenes, tmp_path / "run", {"text.name": vectors, "text.frozen": frozen}))
    model, texts = vtssl.load(run), ["a red star", "nothing"]
    assert torch.equal(model.text_tower.backbone.vectors.weight[5], torch.tensor([0.0, -3, 1])) == frozen
    assert not model.text_tower.backbone.vectors.weight[0].any()
    assert "--format onnx" in command("export", run, "--format", "transformers", "--out", "out").err
    if frozen:
        assert command("export", run, "--format", "onnx", "--out", "out").code == 0
        with contextlib.chdir("out"):
            exec(re.search(r"```python\n(.*?)```", (tmp_path / "out/README.md").read_text(), re.DOTALL)[1], card := {})
        np.testing.assert_allclose(card["encode_texts"](texts)[0], model.encode_texts(texts), atol=1e-5)


def test_training_repeats_and_puts_like_words_together(command, corpus):
    train = ("word2vec", "--data.train", corpus, "--dimensions", 8, "--epochs", 60, "--window", 1)
    for flags in (("--out", "a.vec"), ("--out", "b.bin.gz"), ("--out", "c.vec", "--method", "cbow")):
        assert command(*train, *flags).code == 0
    first, again, cbow = (
        KeyedVectors.load_word2vec_format(n, binary="bin" in n) for n in ("a.vec", "b.bin.gz", "c.vec")
    )
    np.testing.assert_array_equal(first.vectors, again.vectors)
    assert not np.allclose(first.vectors, cbow.vectors)
    assert {word for word, _ in first.most_similar("barn", topn=2)} == {"field", "yard"}
    assert "exists" in command(*train, "--out", "a.vec").err


def test_analogies_are_scored_by_section(command, vectors, tmp_path):
    questions = (
        "\ufeff: royal\r\nHe She King Queen\r\n\r\nhe she king star\r\n: empty\r\n: far\r\nhe she uncle aunt\r\n"
    )
    (tmp_path / "q.txt").write_bytes(questions.encode())
    out = command("word2vec", "--vectors", vectors, "--analogies", "q.txt").out
    assert [line.split() for line in out.splitlines() if re.search(r"\d", line)] == [
        ["royal", "2", "2", "50.0%"],
        ["far", "1", "0"],
        ["All", "3", "2", "50.0%"],
    ]
    (tmp_path / "q.txt").write_text(": royal\nhe she king\n")
    assert "line 2 has 3 words" in command("word2vec", "--vectors", vectors, "--analogies", "q.txt").err


@pytest.mark.parametrize("content", ["", "he 1 2\n", "2 2\nhe 1 2\n", "1 2\nhe 1 nan\n", "1 3\nhe 1 2\n"])
def test_a_bad_file_is_explained(content, scenes, tmp_path):
    (tmp_path / "words.vec").write_text(content)
    with pytest.raises(InputError, match="not in the word2vec format"):
        vtssl.pretrain(tiny(scenes, tmp_path / "run", {"text.name": tmp_path / "words.vec"}))


def test_a_repeated_word_and_one_in_capitals_do_no_harm(command, labelled_texts, tmp_path):
    (tmp_path / "v.txt").write_text("6 2\nUNK 9 9\na 1 0\na 5 5\nb 0 1\nc 2 0\nd 1 2\n")
    (tmp_path / "q.txt").write_text("a b c d")
    assert command("word2vec", "--vectors", "v.txt", "--analogies", "q.txt").code == 0
    run = vtssl.pretrain(one_tower("finetune-text", labelled_texts, "run", {"text.name": "v.txt", "train.steps": 0}))
    assert vtssl.load(run).encode_texts(["A D"]).tolist() == [[1, 1]]
