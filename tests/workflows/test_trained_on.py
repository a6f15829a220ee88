"""No model is scored on what it, or a run that it started from, has trained on."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from manifests import as_csv
from photos import adapted, manifest, photo
from safetensors.torch import load_file
from stand_in_hub import stand_in_hub
from support import metrics, one_tower, serving, stories, tiny, weights

import vtssl
from vtssl.data.sources.formats import PUBLISHED_SIZES
from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError
from vtssl.settings.sections import Data
from vtssl.workflows.history import trained_on_of

SEEN, UNSEEN = range(20), range(100, 120)


@pytest.fixture(scope="module")
def home(aligned, tmp_path_factory):
    """The run `a` has trained on train.csv. Half of mixed.csv is from that, and clean.csv is its other half."""
    home = tmp_path_factory.mktemp("trained-on")
    sets = {"train": range(40), "val": range(40, 52), "other": range(60, 90), "seen": SEEN, "clean": UNSEEN}
    for name, numbers in (sets | {"mixed": [*SEEN, *UNSEEN]}).items():
        manifest(home / f"{name}.csv", numbers)
    adapted(aligned("siglip"), home / "a", {"data.train": home / "train.csv", "data.val": home / "val.csv"})
    return home


def retrieval(run, source, out, split="val", **settings):
    return vtssl.evaluate(run, {f"data.{split}": source} | settings, split=split, out=out)["retrieval"]


def counts(result):
    return result["images"], result["left_out"]


@pytest.mark.parametrize("split", ["val", "test"])
def test_training_images_are_left_out_and_the_result_and_the_report_say_so(split, home, tmp_path):
    mixed, clean = (retrieval(home / "a", home / f"{n}.csv", tmp_path / n, split) for n in ("mixed", "clean"))
    assert (counts(mixed), counts(clean)) == ((20, 20), (20, 0))
    assert (mixed["mean_recall"], mixed["start_mean_recall"]) == (clean["mean_recall"], clean["start_mean_recall"])
    assert "20 images that had been trained on" in next((tmp_path / "mixed").rglob("report.html")).read_text()


def test_too_few_exit_2_and_a_flag_scores_them_and_says_so(home, command):
    arguments = "evaluate", home / "a", "--data.val", home / "seen.csv", "--out", "out"
    refused = command(*arguments)
    assert refused.code == 2 and "20 of the 20 images" in refused.err and "--data.allow_overlap" in refused.err
    assert "20 of these images had been trained on" in " ".join(command(*arguments, "--data.allow_overlap").out.split())
    with open("out/eval/retrieval.json") as file:  # noqa: PTH123
        result = json.load(file)
    assert (*counts(result), result["trained_on"]) == (20, 0, 20)


@pytest.mark.parametrize("start", ["a", "a/model", "a/checkpoints/step-00000003", "export", "tower"])
def test_a_run_remembers_what_its_start_trained_on_even_when_that_is_gone(start, home, command, tmp_path):
    shutil.copytree(home / "a", tmp_path / "a")
    assert command("export", "a", "--format", "original", "--out", "export").code == 0
    if start == "tower":
        changes = {"data.train": home / "other.csv", "image.name": tmp_path / "a", "image.options": {}}
        run = vtssl.pretrain(tiny(None, tmp_path / "b", changes))
    else:
        run = adapted(tmp_path / start, tmp_path / "b", {"data.train": home / "other.csv"})
    for name in ("a", "export"):
        shutil.rmtree(tmp_path / name)
    assert counts(retrieval(run, home / "mixed.csv", None, "test")) == (20, 20)


def test_an_export_holds_no_sketch(home, command, tmp_path):
    assert command("export", home / "a", "--format", "original", "--out", "export").code == 0
    assert [len(TrainedOn.read(folder).sketches) for folder in (home / "a/model", tmp_path / "export")] == [40, 0]
    assert counts(result := retrieval(tmp_path / "export", home / "mixed.csv", None)) == (20, 20)
    assert result["exact_copies_only"] and "exact_copies_only" not in retrieval(home / "a", home / "mixed.csv", "out")


def test_a_tower_from_within_an_export_remembers(command, tmp_path):
    seen, mixed = manifest(tmp_path / "a.csv", SEEN), manifest(tmp_path / "b.csv", [*SEEN, *UNSEEN])
    run = vtssl.pretrain(tiny(None, tmp_path / "a", {"data.train": seen, "data.val_share": 0}))
    assert command("export", run, "--format", "sentence-transformers", "--out", "export").code == 0
    towers = list(tmp_path.glob("export/*_Transformer"))
    assert len(towers) == 2 and all(trained_on_of(tower).count for tower in towers)
    text = next(tower for tower in towers if (tower / "tokenizer.json").exists())
    heir = {"data.train": manifest(tmp_path / "c.csv", range(60, 80)), "data.val": mixed}
    heir |= {"text.name": str(text), "text.pretrained": True, "text.vocabulary_size": None}
    heir = vtssl.pretrain(tiny(None, tmp_path / "b", heir))
    assert counts(vtssl.evaluate(heir, report=False)["retrieval"]) == (20, 20)


def test_an_export_without_its_record_says_so(home, command, tmp_path):
    assert command("export", home / "a", "--format", "original", "--out", "export").code == 0
    (tmp_path / "export/trained-on.npz").unlink()
    heir = adapted(tmp_path / "export", tmp_path / "b", {"data.train": home / "other.csv"})
    for model in (tmp_path / "export", heir):
        assert "cannot be known" in retrieval(model, home / "mixed.csv", None, "test")["unknown_training"]


@pytest.mark.parametrize("name", ["local-dir:export", "shop/model"])
def test_an_export_remembers_under_any_name(name, home, command, tmp_path):
    assert command("export", home / "a", "--format", "original", "--out", "export").code == 0
    with stand_in_hub(tmp_path / "hub") as hub:
        hub.publish("shop/model", tmp_path / "export")
        for model in (name, adapted(name, tmp_path / "b", {"data.train": home / "other.csv"})):
            assert counts(retrieval(model, home / "mixed.csv", None, "test")) == (20, 20)


def test_new_images_are_trained_on_and_not_held_out_in_the_place_of_old_ones(aligned, tmp_path):
    half = {"data.val_share": 0.5}
    old = adapted(
        aligned("siglip"),
        tmp_path / "old",
        {"data.train": manifest(tmp_path / "a.csv", range(40)), "data.val_share": 0},
    )
    new = adapted(old, tmp_path / "new", half | {"data.train": manifest(tmp_path / "b.csv", range(80))})
    images, left_out = counts(vtssl.evaluate(new, report=False)["retrieval"])
    assert 10 <= images <= 30 and images + left_out == 40
    assert len(TrainedOn.read(new / "model").sketched) == 80 - images


def test_the_flag_also_scores_a_held_out_share_that_was_trained_on(home, command):
    arguments = "evaluate", home / "a", "--data.train", home / "train.csv", "--data.val_share", 0.5, "--out", "out"
    assert "too few to hold out" in command(*arguments).err
    assert "20 of these images had been trained on" in " ".join(command(*arguments, "--data.allow_overlap").out.split())


def test_a_started_run_that_has_trained_on_its_validation_set_goes_on_without_it(home, tmp_path, caplog):
    own = {"data.train": home / "other.csv", "data.val": home / "seen.csv", "train.keep": "best"}
    before = weights(run := adapted(home / "a", tmp_path / "b", own | {"data.allow_overlap": True}))
    last = metrics(adapted(home / "a", run, own | {"train.steps": 5}))[-1]
    assert (last["step"], "val_loss" in last, "goes on without one" in caplog.text) == (5, False, True)
    torch.testing.assert_close(load_file(run / "model-step-00000003/model.safetensors"), before, rtol=0, atol=0)


def test_a_model_that_has_trained_on_the_others_validation_set_does_not_stop_their_comparison(home, aligned, command):
    shared = {"data.train": home / "other.csv", "data.val": home / "seen.csv"}
    runs = [adapted(aligned("siglip"), f"run-{seed}", shared | {"seed": seed}) for seed in (0, 1)]
    assert command("compare", *runs).code == 0
    done = command("compare", *runs, shutil.copytree(home / "a", "a"))
    assert (done.code, "not there for a." in done.err) == (0, True)


def test_resized_training_images_are_known_without_the_training_set(aligned, tmp_path):
    run = adapted(aligned("siglip"), tmp_path / "run", {"data.train": manifest(tmp_path / "old/train.csv", range(10))})
    shutil.rmtree(tmp_path / "old")
    test = manifest(tmp_path / "test.csv", [*range(10), *UNSEEN])
    for number in range(10):
        photo(number).resize((48, 32)).save(tmp_path / f"photos/{number}.png")
    assert counts(retrieval(run, test, None, "test")) == (21, 9)


def test_what_the_start_trained_on_is_not_held_out(home, tmp_path):
    with pytest.raises(InputError, match=r"trained on 40 of the 40 images .* too few to hold out"):
        adapted(home / "a", tmp_path / "refused", {"data.train": home / "train.csv"})
    run = adapted(home / "a", tmp_path / "c", {"data.train": home / "mixed.csv", "data.val_share": 0.25})
    vtssl.evaluate(run)
    shown = {point["name"] for point in json.loads((run / "eval/examples.json").read_text())["map"]["points"]}
    assert len(shown) == 10 and shown <= {f"photos/{number}.png" for number in UNSEEN}


def test_the_held_out_images_stay_the_same_under_other_paths(aligned, home, tmp_path):
    run = adapted(aligned("siglip"), tmp_path / "run", {"data.train": home / "train.csv", "data.val_share": 0.3})
    rows = [{"image": home / f"photos/{n}.png", "caption": line.split(",")[1]} for n, line in enumerate(_lines(home))]
    before = vtssl.evaluate(run)["retrieval"]
    after = vtssl.evaluate(run, {"data.train": as_csv(tmp_path / "moved.csv", rows), "data.val_share": 0.3})[
        "retrieval"
    ]
    assert (counts(after), after["mean_recall"]) == ((12, 0), before["mean_recall"])


def _lines(home):
    return (home / "train.csv").read_text().splitlines()[1:]


def test_compare_leaves_out_what_any_of_the_models_trained_on(aligned, home, command, tmp_path):
    run = shutil.copytree(home / "a", tmp_path / "a")
    assert command("compare", aligned("siglip"), run, "--data.val", home / "seen.csv").code == 2
    found = {}
    for name in ("mixed", "clean"):
        rows = json.loads(command("compare", aligned("siglip"), run, "--data.val", home / f"{name}.csv", "--json").out)
        (found[name],) = [row for row in rows if row["metric"] == "mean_recall" and name in row["data"]]
    assert (found["mixed"]["left_out"], found["mixed"]["runs"]) == (20, found["clean"]["runs"])


def test_a_figure_on_training_images_is_not_compared_later(aligned, home, command, tmp_path):
    run = shutil.copytree(home / "a", tmp_path / "a")
    first = command("compare", run, aligned("siglip"), "--data.val", home / "seen.csv", "--data.allow_overlap")
    assert "20 of these images had been trained on" in first.err
    rows = json.loads(command("compare", run, aligned("siglip"), "--json").out)
    assert {row["data"] for row in rows} == {str(home / "val.csv")}


def test_copies_of_validation_and_test_images_leave_the_training_set(aligned, home, tmp_path):
    test = manifest(tmp_path / "test.csv", range(200, 212))
    photo(39).resize((48, 32)).save(tmp_path / "photos/200.png")
    data = {"data.train": home / "train.csv", "data.val": home / "mixed.csv", "data.test": test}
    run = adapted(aligned("siglip"), tmp_path / "run", data)
    assert metrics(run)[0]["epoch"] == round(8 / 19, 4)
    found = [counts(vtssl.evaluate(run, split=split)["retrieval"]) for split in ("val", "test")]
    assert found == [(40, 0), (12, 0)]
    with pytest.raises(InputError, match="nothing is left to train on"):
        adapted(aligned("siglip"), tmp_path / "none", data | {"data.train": home / "seen.csv"})


def test_a_test_set_that_is_named_on_resuming_changes_no_training_image(aligned, home, tmp_path):
    data = {"data.train": home / "train.csv", "data.val": home / "val.csv"}
    adapted(aligned("siglip"), tmp_path, data)
    adapted(aligned("siglip"), tmp_path, data | {"data.test": home / "mixed.csv", "train.steps": 5})
    assert counts(vtssl.evaluate(tmp_path, split="test")["retrieval"]) == (20, 20)


@pytest.mark.parametrize("sizes", [{}, {"held_out": (24,)}])
def test_ones_own_data_in_cocos_layout_is_no_official_split(sizes, own_scenes, tmp_path):
    train, val = (sorted((own_scenes / f"{split}2017").iterdir()) for split in ("train", "val"))
    with patch.dict(PUBLISHED_SIZES, sizes):
        run = vtssl.pretrain(tiny(own_scenes, tmp_path / "a", {"train.steps": None, "train.epochs": 1}))
        for seen, copy in zip(train[:4], val, strict=False):
            shutil.copy(seen, copy)
        assert len(Splits(Data(root=str(own_scenes))).train) == 68
        assert counts(vtssl.evaluate(run, report=False)["retrieval"]) == (20, 4)


@patch.dict(PUBLISHED_SIZES, {"train": (72,), "held_out": (24,)})
def test_an_official_split_stays_as_published_unless_other_data_brought_its_images(own_scenes, tmp_path):
    (first, *_), (copy, *others) = (sorted((own_scenes / f"{split}2017").iterdir()) for split in ("train", "val"))
    shutil.copy(first, copy)
    assert len(Splits(Data(root=str(own_scenes))).train) == 72
    assert counts(vtssl.evaluate(vtssl.pretrain(tiny(own_scenes, tmp_path / "a")))["retrieval"]) == (24, 0)
    rows = [{"image": path, "caption": path.stem} for path in others[:4]]
    own = {"data.train": as_csv(tmp_path / "own.csv", rows), "train.batch_size": 4}
    run = vtssl.pretrain(tiny(None, tmp_path / "b", own))
    assert counts(vtssl.evaluate(run, {"data.root": own_scenes})["retrieval"]) == (20, 4)


def test_a_stream_passes_over_validation_images_and_remembers_the_rest(aligned, home, command, tmp_path):
    assert (
        command("prepare", "shards", "--data.train", home / "train.csv", "--data.val_share", 0, "--out", "s").code == 0
    )
    val = manifest(tmp_path / "val.csv", [0, 1, 2, *range(300, 310)])
    with serving(tmp_path / "s") as server:
        run = adapted(aligned("siglip"), tmp_path / "run", {"data.train": server.url, "data.val": val})
        assert counts(vtssl.evaluate(run)["retrieval"]) == (13, 0)
        assert counts(retrieval(run, home / "mixed.csv", None, "test")) == (23, 17)


def test_texts_that_were_trained_on_are_left_out_too(labelled_texts, tmp_path):
    run = vtssl.pretrain(one_tower("finetune-text", labelled_texts, tmp_path / "run", {"data.val_share": 0}))
    rows = [{"text": sentences[0], "label": animal} for animal, sentences in stories(230)][180:]
    result = vtssl.evaluate(run, {"data.val": as_csv(tmp_path / "val.csv", rows)})["finetuned"]
    assert (result["texts"], result["left_out"]) == (30, 20)


def test_a_copy_of_a_labelled_shot_is_not_classified(aligned, tmp_path):
    val = manifest(tmp_path / "val.csv", range(12), labels=True)
    photo(0).save(tmp_path / "photos/9.png", compress_level=1)
    assert (
        vtssl.evaluate(aligned("siglip"), {"data.val": val, "probe.shots": 1}, out=tmp_path / "out")["neighbours"][
            "images"
        ]
        == 8
    )


def test_a_damaged_record_is_not_taken_for_an_empty_one(home, tmp_path):
    run = shutil.copytree(home / "a", tmp_path / "a")
    (run / "model/trained-on.npz").write_bytes((run / "model/trained-on.npz").read_bytes()[:200])
    with pytest.raises(InputError, match=r"trained-on\.npz is damaged"):
        vtssl.evaluate(run)
