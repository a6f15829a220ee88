"""What `vtssl evaluate` tells a shop: the answer, the queries, the columns and the confused classes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from manifests import json_lines
from photos import adapted, label, photo
from sklearn.metrics import confusion_matrix as their_matrix

import vtssl
from vtssl.evaluation.metrics import confusion
from vtssl.evaluation.retrieval import Retrieval
from vtssl.reporting.answer import answer
from vtssl.reporting.breakdowns import confusion_matrix
from vtssl.reporting.report import write_report
from vtssl.storage.runs import Run
from vtssl.workflows.evaluate import measure

ROWS = [
    {"image": f"{n}.png", "caption": f"={label(n)} picture {n} é", "colour": label(n), "type": ["hat", "bag"][n % 2]}
    | {"sku": f"p{n // 2}", "rank": "@top"}
    for n in range(64)
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    for number, row in enumerate(ROWS):
        photo(number).save(folder / row["image"])
    json_lines(folder / "train.jsonl", ROWS[40:])
    json_lines(folder / "val.jsonl", ROWS[:40])
    return {"data.train": folder / "train.jsonl", "data.val": folder / "val.jsonl"}


@pytest.fixture(scope="module")
def evaluated(aligned, data, tmp_path_factory):
    run = adapted(aligned("clip"), tmp_path_factory.mktemp("adapted"), data)
    return run, vtssl.evaluate(run)


@pytest.fixture
def copied(evaluated, tmp_path):
    return Run(shutil.copytree(evaluated[0], tmp_path / "copy"))


def ranks_by_hand(run, data):
    paths = [data["data.val"].parent / row["image"] for row in ROWS[:40]]
    scores = vtssl.load(run).similarity(paths, [row["caption"] for row in ROWS[:40]]).numpy()
    return (scores >= scores.diagonal()).sum(axis=0), scores.argmax(axis=0)


def test_every_query_has_a_row_and_those_that_fell_most_are_shown(evaluated, data):
    run, results = evaluated
    (ranks, first), (before, _) = (ranks_by_hand(own, data) for own in (run, run / "untrained"))
    table = pd.read_csv(run / "eval/queries.csv")
    assert list(table)[:5] == ["caption", "image", "rank", "start_rank", "found_first"]
    assert list(table)[6:] == ["colour", "type", "sku", "data_rank"]
    assert (list(table["rank"]), list(table["start_rank"])) == (list(ranks), list(before))
    assert list(table["found_first"]) == [f"{number}.png" for number in first]
    assert list(table.loc[1, ["caption", "image", "data_rank"]]) == ["'=green picture 1 é", "1.png", "'@top"]
    searches = json.loads((run / "eval/examples.json").read_text())["searches"]
    assert searches["moved"] == {"better": sum(ranks < before), "worse": sum(ranks > before), "all": 40}
    assert searches["worse"][0]["caption"] == ROWS[(ranks / before).argmax()]["caption"]
    for colour, own in table.groupby("colour"):
        found = [
            results["attributes"][f"{key}/colour={colour}"] for key in ("captions", "recall_at_5", "start_recall_at_5")
        ]
        assert found == pytest.approx([len(own), (own["rank"] <= 5).mean(), (own["start_rank"] <= 5).mean()])


def test_the_intervals_draw_products(evaluated, data):
    (run, results), rng = evaluated, np.random.default_rng(0)
    found = (ranks_by_hand(run, data)[0] <= 10).reshape(20, 2)
    (file,) = Run(run).resamples.glob("retrieval-*")
    expected = [found[rng.integers(20, size=20)].mean() for _ in range(500)]
    assert json.loads(file.read_text())["text_to_image_r10_resamples"] == pytest.approx(expected)
    assert results["retrieval"]["groups"] == 20


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [(0.01, 0.2, "is better than"), (0, 0.2, "no clear difference from"), (-0.2, -0.01, "is worse than")],
)
def test_the_paired_interval_decides_the_answer(low, high, words, evaluated, aligned):
    figures = {
        "mean_recall": 0.6,
        "start_mean_recall": 0.5,
        "change_mean_recall_low": low,
        "change_mean_recall_high": high,
    }
    run, result = Run(evaluated[0]), evaluated[1]["retrieval"] | figures
    said = answer(run, {"retrieval": result})
    assert f"{words} its start, {aligned('clip')}, a published model that could be downloaded" in said.sentence
    assert f"60.0% against 50.0%, a change of +10.0 points (95% interval {100 * low:+.1f} to" in said.sentence
    assert said.notes == [], "Nothing was chosen by these images."
    assert "no telling" in answer(run, {"retrieval": result | {"groups": 4}}).sentence


def test_only_a_published_start_could_be_downloaded(evaluated, data, trained, tmp_path):
    results, second = {"retrieval": evaluated[1]["retrieval"]}, adapted(evaluated[0], tmp_path / "second", data)
    for run, words in [(second, "an earlier run"), (trained, "random heads")]:
        said = answer(Run(run), results)
        assert (words in said.sentence, "download" in said.sentence) == (True, False)
        assert f"`vtssl compare google/siglip-base-patch16-224 {run}`" in said.notes[-1]


def test_the_images_that_chose_the_model_are_said_to(copied, evaluated):
    copied.write_kept({"taken": 3, "step": 3, "start": 0.1})
    result = evaluated[1]["retrieval"]
    assert "--split test" in answer(copied, {"retrieval": result}).notes[0]
    assert answer(copied, {"retrieval": result | {"validated_on": 7}}).notes[0].startswith("7 of these images chose")
    assert answer(copied, {"retrieval": result | {"validated_on": 0}}).notes == []


def test_examples_of_an_earlier_release_are_still_shown(copied):
    stored = json.loads(copied.result("examples").read_text())
    searches = stored["searches"]
    del searches["worse"], searches["moved"]
    for search in (*searches["random"], *searches["worst"]):
        del search["start_rank"]
    for picture in searches["pictures"].values():
        del picture["caption"]
    copied.result("examples").write_text(json.dumps(stored))
    assert write_report(copied).read_text().count("Its image, ") == 10


def test_a_kept_start_is_said_once_scored_once_and_has_no_zeros(aligned, data, command, monkeypatch, tmp_path):
    run = adapted(aligned("clip"), tmp_path / "run", data | {"train.keep": "best", "train.lr": 1e-9})
    calls, score = [], Retrieval.run
    monkeypatch.setattr(Retrieval, "run", lambda *given: calls.append(1) or score(*given))
    out = " ".join(command("evaluate", run).out.split())
    assert (out.startswith("This model is identical to its start"), calls, out.count("recall at")) == (True, [1], 1)
    for text in (out, (run / "report.html").read_text()):
        assert (text.count("did not clearly beat"), "+0.000" in text, "Start" in text) == (1, False, False)
        assert f"vtssl audit {run} --data.train {data['data.train']}" in text
    result = Run(run).read_results()["attributes"]
    assert result["start_precision_at_10"] == result["precision_at_10"]
    published = " ".join(command("evaluate", aligned("clip"), "--data.val", data["data.val"]).out.split())
    assert "with no further training" in published
    compared = " ".join(command("compare", aligned("clip"), run).out.split())
    assert ("Precision at 10" in compared, "same weights" in compared, "+0.000" in compared) == (True, True, False)


def test_queries_go_with_their_results_and_a_users_file_stays(copied, command):
    copied.set_results_aside()
    assert (copied.queries.exists(), (copied.results / "step-00000003/queries.csv").exists()) == (False, True)
    copied.queries.write_text("caption,image\nmine,a.png\n")
    assert "queries.csv was not written by vtssl" in command("evaluate", copied.path).err
    shutil.copy(copied.results / "step-00000003/retrieval.json", copied.results)
    copied.set_results_aside()
    assert copied.queries.read_text().endswith("mine,a.png\n")


def test_a_sweep_measures_attributes_and_leaves_no_queries_of_a_replaced_result(copied, evaluated):
    measured = measure(copied, ["attributes", "retrieval"], {})["attributes"]
    assert (measured["precision_at_10"], copied.queries.exists()) == (
        evaluated[1]["attributes"]["precision_at_10"],
        False,
    )


@pytest.mark.parametrize("classes", [2, 3000])
def test_a_confusion_matrix_is_scikit_learns_with_the_rest_joined(classes):
    rng, names = np.random.default_rng(0), [f"c{number}" for number in range(classes)]
    true, given = rng.integers(classes, size=(2, 2000))
    true[:9], given[:9] = classes - 1, 0
    one_hot = np.eye(classes, dtype=bool)
    matrix = confusion_matrix({"confusion": confusion(one_hot[true], one_hot[given], names)})
    joined = [[names[n] if names[n] in matrix.names else matrix.names[-1] for n in side] for side in (true, given)]
    assert matrix.counts == their_matrix(*joined, labels=matrix.names).tolist()
    assert (len(matrix.names), names[-1] in matrix.names) == (min(classes, 25), True)
