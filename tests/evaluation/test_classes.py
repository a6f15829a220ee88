"""Labels that are spelt in several ways, and more classes or images than an evaluation can take."""

import json
import unicodedata

import numpy as np
import pytest
import torch
from manifests import as_csv
from photos import adapted, label, manifest

import vtssl
from vtssl.data import records
from vtssl.evaluation import few_labels, probe, retrieval
from vtssl.evaluation.gallery import retrieval_ranks, standard_ranks
from vtssl.training import recall


def labelled(path, labels):
    """`labels` has the number of each row's picture, and its label."""
    manifest(path, dict(labels))
    return as_csv(path, [{"image": f"photos/{n}.png", "caption": f"picture {n}", "label": own} for n, own in labels])


@pytest.mark.parametrize("other", ["CAFÉ", "café.", unicodedata.normalize("NFD", "café"), "\uff43\uff41\uff46é"])
def test_spellings_of_a_label_are_one_class(other, command, tmp_path):
    source = labelled(tmp_path / "m.csv", [(0, "café"), (0, other), (1, "a"), (2, "A")])
    done = command("check-data", "--config", "finetune", "--data.train", source, "--json")
    assert json.loads(done.out)["classes"] == ["café", "a", "A"]


def test_splits_that_spell_their_labels_differently_score_as_if_they_did_not(aligned, tmp_path):
    train = labelled(tmp_path / "train.csv", [(n, label(n)) for n in range(30)])
    results = []
    for name, spell in {"same": str, "capitals": str.upper}.items():
        val = labelled(tmp_path / f"{name}.csv", [(n, spell(label(n))) for n in range(30, 45)])
        results.append(
            vtssl.linear_eval(aligned("siglip"), {"data.train": train, "data.val": val}, out=tmp_path / name)
        )
    assert [(own["classes"], own["top1"]) for own in results] == [(3, results[0]["top1"])] * 2


@pytest.mark.parametrize(
    ("limits", "left", "message"),
    [
        ([(probe, "MANY_CLASSES"), (few_labels, "MANY_CLASSES")], ["retrieval", "zero_shot", "neighbours"], "are ids"),
        ([(records, "MAX_CLASSES")], ["retrieval"], "vtssl takes 11 classes"),
        ([(retrieval, "MOST_IMAGES")], ["zero_shot", "neighbours", "linear", "few_labels"], "ranks at most 11"),
    ],
)
def test_what_is_beyond_a_limit_is_refused_and_the_rest_is_scored(
    limits, left, message, aligned, monkeypatch, caplog, tmp_path
):
    for module, name in limits:
        monkeypatch.setattr(module, name, 11)
    rows = {"train": range(24), "val": range(24, 36)}
    data = {f"data.{k}": labelled(tmp_path / f"{k}.csv", [(n, f"item {n % 12}") for n in v]) for k, v in rows.items()}
    assert list(vtssl.evaluate(aligned("siglip"), data, out=tmp_path / "out")) == left
    assert message in caplog.text


def test_training_ranks_only_a_part_of_a_large_validation_set(towers, aligned, monkeypatch, tmp_path):
    sizes = []
    monkeypatch.setattr(recall, "standard_ranks", lambda x, *rest: sizes.append(len(x)) or standard_ranks(x, *rest))
    monkeypatch.setattr("vtssl.training.start.MOST_TO_CHOOSE_BY", 20)
    monkeypatch.setattr("vtssl.training.fitted_heads.MOST_TO_FIT_BY", 10)
    data = {
        "data.train": manifest(tmp_path / "a.csv", range(16)),
        "data.val": manifest(tmp_path / "b.csv", range(20, 50)),
    }
    own = {name: towers[name] for name in ("image.name", "text.name")} | {"head.start": "fitted", "data.image_size": 32}
    adapted(None, tmp_path / "run", data | own)
    assert sizes[:15] == [10] * 15 and set(sizes[15:]) == {20}


@pytest.mark.parametrize("seed", range(5))
def test_ranks_with_many_ties_equal_those_of_sorting(seed):
    rng = np.random.default_rng(seed)
    images, texts = (torch.from_numpy(rng.integers(2, size=(count, 3))).float() for count in (9, 12))
    pairs = torch.from_numpy(np.stack([rng.permutation(30) % 9, rng.permutation(30) % 12], axis=1))
    scores, right = (images @ texts.T).numpy(), np.zeros((9, 12), dtype=bool)
    right[pairs[:, 0], pairs[:, 1]] = True
    wrong_first = [own[np.lexsort((own, -row))].argmax() for row, own in zip(scores, right, strict=True)]
    assert retrieval_ranks(images, texts, pairs)["image_to_text"].tolist() == wrong_first
    order = (-scores[:, pairs[:, 1]]).argsort(axis=1, kind="stable")
    in_order = (pairs[:, 0].numpy()[order] == np.arange(9)[:, None]).argmax(axis=1)
    assert standard_ranks(images, texts, pairs)["image_to_text"].tolist() == in_order.tolist()
