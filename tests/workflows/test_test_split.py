"""`data.test`, a source's own test split, and `--split test`."""

import json
import shutil
import tarfile

import pytest
from manifests import dump, json_lines
from support import one_tower, tiny, tiny_views

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.registry import Needs
from vtssl.settings.sections import Data
from vtssl.storage.runs import Run

ROWS = {"train": range(32), "val": range(32, 44), "test": range(44, 54)}


@pytest.fixture(scope="module")
def images(scenes):
    return sorted((scenes / "train2017").iterdir())


def manifest(path, images, rows):
    labels = ["ring", "star"]
    return json_lines(path, ({"image": str(images[n]), "caption": f"scene {n}", "label": labels[n % 2]} for n in rows))


@pytest.fixture(scope="module")
def data(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits")
    return {f"data.{split}": manifest(folder / f"{split}.jsonl", images, rows) for split, rows in ROWS.items()}


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    return vtssl.pretrain(tiny(None, tmp_path_factory.mktemp("finished"), data))


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def files(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and folder / "cache" not in path.parents
    }


def test_test_results_stand_apart_from_those_on_validation(run, command):
    assert vtssl.evaluate(run)["retrieval"]["split"] == "val"
    before = files(run)
    done = command("evaluate", run, "--split", "test")
    assert done.code == 0
    assert "10 test images" in done.out
    assert "validation" not in done.out + done.err
    assert before.items() <= files(run).items()
    results = Run(run, "test").read_results()
    assert {"retrieval", "zero_shot", "linear"} <= results.keys()
    assert {(result["split"], result["images"]) for result in results.values()} == {("test", 10)}
    assert results["linear"]["train_images"] == 32
    page = (run / "eval/test/report.html").read_text()
    assert "10 test images" in page
    assert not any(words in page.lower() for words in ("validation images", "validation set", "validation captions"))


def test_the_figures_are_those_of_the_same_file_as_a_validation_set(run, data):
    tested = vtssl.evaluate(run, split="test", report=False)
    assert not Run(run).probe.exists()
    validated = vtssl.evaluate(run, {"data.val": data["data.test"]}, report=False)
    assert tested == {name: result | {"split": "test"} for name, result in validated.items()}
    assert {"start_mean_recall", "change_mean_recall_low"} <= tested["retrieval"].keys()


def test_training_never_reads_the_test_set_and_a_longer_run_sets_its_results_aside(data, tmp_path):
    settings = data | {"data.test": tmp_path / "absent.jsonl"}
    run = vtssl.pretrain(tiny(None, tmp_path / "run", settings))
    with pytest.raises(InputError, match=r"data\.test is .*absent\.jsonl, which does not exist"):
        vtssl.evaluate(run, split="test")
    vtssl.evaluate(run, {"data.test": data["data.test"]}, split="test")
    vtssl.pretrain(tiny(None, run, data | {"train.steps": 6}))
    assert not list((run / "eval/test").iterdir())
    assert {"retrieval.json", "report.html"} <= {path.name for path in (run / "eval/step-00000004/test").iterdir()}


def test_no_test_set_is_an_error_that_names_the_remedy(own_run, command):
    done = command("evaluate", own_run, "--split", "test", "--probe.words", "red")
    assert (done.code, "There is no test set" in done.err, "--data.test" in done.err) == (2, True, True)
    with pytest.raises(InputError, match="must be val or test"):
        vtssl.evaluate(own_run, split="train")


def test_a_test_set_that_is_named_but_not_scored_is_warned_of(run, data, command):
    assert "only with --split test" in command("evaluate", run, "--data.test", data["data.test"]).err


@pytest.mark.parametrize("name", ["eval/test", "eval/test/report.html", "eval/test/retrieval.json"])
def test_a_file_of_the_user_is_not_written_over(run, name):
    (run / name).parent.mkdir(parents=True, exist_ok=True)
    (run / name).write_text("mine")
    with pytest.raises(InputError, match="not written by vtssl"):
        vtssl.evaluate(run, split="test")
    assert (run / name).read_text() == "mine"


def test_test_images_that_are_in_another_split_are_left_out_or_counted(run, images, command, tmp_path):
    leaky = manifest(tmp_path / "leaky.jsonl", images, [0, 1, 2, 32, 33, 60, 61])
    done, results = command("evaluate", run, "--split", "test", "--data.test", leaky), Run(run, "test").read_results()
    assert done.err.count("has trained on 3 images") == 1
    assert {(own["images"], own["left_out"], own["also_in_validation"]) for own in results.values()} == {(4, 3, 2)}
    assert "2 of these images are validation images too" in (run / "eval/test/report.html").read_text()


def test_captions_are_scored_where_the_training_data_is_gone(run, images, command, tmp_path):
    rows = json_lines(tmp_path / "t.jsonl", ({"image": str(images[n]), "caption": f"scene {n}"} for n in range(30, 54)))
    done = command("evaluate", run, "--split", "test", "--data.test", rows, "--data.train", "gone.csv")
    assert (done.code, Run(run, "test").read_results()["retrieval"]["left_out"]) == (0, 2)


def test_a_published_model_needs_only_a_test_set_and_is_compared_on_it(run, aligned, data, command, tmp_path):
    assert command("evaluate", aligned("clip"), "--data.test", data["data.test"], "--split", "test").code == 0
    (made,) = (tmp_path / "runs").iterdir()
    results = Run(made, "test").read_results()
    assert (list(results), Run(made).read_results()) == (["retrieval", "zero_shot"], {})
    rows = json.loads(command("compare", run, aligned("clip"), "--split", "test", "--json").out)
    assert {(row["split"], row["data"]) for row in rows} == {("test", str(data["data.test"]))}
    assert rows[0]["runs"][1]["value"] == results["retrieval"]["text_to_image_r1"]
    assert "On the test set" in command("compare", run, made, "--split", "test").out


def test_the_pretext_task_is_scored_on_the_test_set(data, tmp_path):
    run = vtssl.pretrain(one_tower("rotation", None, tmp_path, data))
    result = vtssl.evaluate(run, split="test", report=False)["pretext"]
    assert (result["split"], result["images"]) == ("test", 10)


def karpathy(folder, images):
    listed = [
        {"filename": str(images[n]), "split": split, "sentences": [{"raw": "a scene"}]}
        for split, rows in ROWS.items()
        for n in rows
    ]
    return dump(folder / "dataset.json", {"images": listed})


def folders(folder, images):
    for split, rows in ROWS.items():
        (folder / split).mkdir()
        for n in rows:
            shutil.copy(images[n], folder / split)
    return folder


def shards(folder, images):
    for split, rows in ROWS.items():
        with tarfile.open(folder / f"{split}-0.tar", "w") as tar:
            for n in rows:
                tar.add(images[n], images[n].name)
    return folder


@pytest.mark.parametrize("make", [karpathy, folders, shards])
def test_a_source_has_its_own_test_split(make, images, data, tmp_path):
    source = str(make(tmp_path, images))
    own = Splits(Data(train=source), Needs(images=True))
    for split, rows in ROWS.items():
        assert [name.rpartition("/")[2] for name in getattr(own, split).names] == [images[n].name for n in rows]
    assert Splits(Data(test=source), Needs(images=True)).test.fingerprint() == own.test.fingerprint()
    assert len(Splits(Data(train=source, test=str(data["data.val"]))).test) == 12


def test_one_split_never_silently_stands_in_for_another(images, scenes, tmp_path, caplog):
    entry = {"filename": str(images[0]), "split": "test", "sentences": [{"raw": "a scene"}]}
    only = str(dump(tmp_path / "only.json", {"images": [entry]}))
    with pytest.raises(InputError, match="has no training split, only test"):
        _ = Splits(Data(train=only)).train
    assert len(Splits(Data(val=only)).val) == 1
    assert "is a test set, and is used for validation" in caplog.text
    with pytest.raises(InputError, match="has no test part"):
        _ = Splits(Data(test=str(scenes))).test


def test_a_published_test_set_counts_only_if_it_does_not_validate(drawings, tmp_path):
    with pytest.raises(InputError, match="is the validation set"):
        _ = Splits(Data(root=str(drawings)), Needs(images=True)).test
    run = vtssl.pretrain(tiny_views(drawings, tmp_path, {"data.val_share": 0.3}))
    for result in vtssl.evaluate(run, split="test", report=False).values():
        assert (result["split"], result["data"]) == ("test", str(drawings / "images_evaluation"))
    assert not Run(run).probe.exists(), "It was fitted on shots of the test set."
