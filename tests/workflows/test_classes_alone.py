"""`adapt` with labels and no captions, and `classify` with --allow-none and --multi-label."""

import json

import numpy as np
import pytest
from colours import adapt, patch
from crashing import crash
from manifests import as_csv
from support import assert_same_weights

import vtssl
from vtssl.storage.runs import Run

CLASSES = {"dog": (3, 0, 0), "cat": (0, 3, 0), "bus": (0, 0, 3)}


def folders(root, each, classes=CLASSES, seed=0):
    rng = np.random.default_rng(seed)
    for name, levels in classes.items():
        for number in range(each):
            patch(root / name / f"{number}.png", levels, rng)
    return root


def small(model, data):
    return {"init": model, "data.train": data, "train.precision": "fp32", "data.workers": 0}


@pytest.fixture(scope="module")
def run(deep_siglip, tmp_path_factory):
    root = tmp_path_factory.mktemp("classes")
    return vtssl.pretrain(adapt(small(deep_siglip, folders(root / "data", 16)), root / "run"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return folders(tmp_path_factory.mktemp("new"), 20, CLASSES | {"other": (2, 2, 2)}, seed=1)


def by_folder(results):
    found = {}
    for result in results:
        found.setdefault(result["image"].split("/")[-2], []).append(result["label"])
    return found


def test_classify_uses_the_classifier_with_no_further_step(run, new, command):
    found = by_folder(json.loads(command("classify", run, "--images", new, "--json").out))
    assert all(found[name] == [name] * 20 for name in CLASSES)
    assert None not in found["other"]
    assert (Run(run).read_kept()["images"], Run(run).read_launch().steps) == (48, 0)


def test_allow_none_keeps_the_known_images_and_refuses_the_others(run, new, command):
    found = by_folder(json.loads(command("classify", run, "--images", new, "--json", "--allow-none").out))
    assert sum(found[name].count(name) for name in CLASSES) >= 48
    assert found["other"] == [None] * 20
    assert "no class fits" in command("classify", run, "--images", new / "other", "--allow-none").out


def test_multi_label_agrees_with_the_best_label(run, new):
    results = vtssl.load(run).predict(new, allow_none=True, multi_label=True)
    assert all(own["labels"][:1] == ([own["label"]] if own["label"] else []) for own in results)
    counts = np.bincount([len(own["labels"]) for own in results])
    assert counts[0] >= 20 and counts[1] >= 45


def test_named_classes_borrow_the_thresholds_if_the_run_knows_them(run, new, deep_siglip, command):
    found = by_folder(vtssl.load(run).predict(new, ["Dog", "cat"], allow_none=True))
    assert found["bus"] == [None] * 20 != found["dog"]
    for model, classes in ((run, "dog,zebra"), (deep_siglip, "dog,cat")):
        refused = command("classify", model, "--images", new, "--classes", classes, "--allow-none")
        assert (refused.code, "held-out images of these classes" in refused.err) == (2, True)


def test_held_out_images_that_helped_to_fit_it_are_scored_out_of_fold(run, tmp_path):
    model = vtssl.load(run)
    assert len(model.fitted_classifier.digests) == 4
    result = vtssl.evaluate(run, out=tmp_path / "a")["classifier"]
    assert (result["images"], result["balanced_accuracy"]) == pytest.approx((4, 1))
    assert "The classifier is" in (tmp_path / "a/report.html").read_text()
    with pytest.MonkeyPatch.context() as patching:
        model.fitted_classifier.out_of_fold.neg_()
        patching.setattr("vtssl.workflows.evaluate.load", lambda *_: model)
        assert vtssl.evaluate(run, out=tmp_path / "b", report=False)["classifier"]["balanced_accuracy"] == 0


def test_the_export_and_the_model_folder_hold_the_classifier(run, new, command, tmp_path):
    from safetensors.torch import load_file

    model = vtssl.load(run / "model")
    z = model.encode_images(sorted(new.glob("*/0.png")))
    assert command("export", run, "--format", "original", "--out", "out").code == 0
    layer = load_file(tmp_path / "out/classifier.safetensors")
    logits = z / z.norm(dim=1, keepdim=True) @ layer["weight"].T + layer["bias"]
    assert logits.softmax(dim=1).allclose(model.classify(z), atol=1e-5)
    assert json.loads((tmp_path / "out/classes.json").read_text())["classes"] == model.classes


def test_images_with_several_labels_get_all_of_them(deep_siglip, tmp_path):
    rng, kinds = np.random.default_rng(0), [(3, 0, 0), (0, 3, 0), (0, 0, 3), (3, 3, 0), (0, 3, 3)] * 14
    truth = [[name for name, level in zip(CLASSES, levels, strict=True) if level] for levels in kinds]
    images = [patch(tmp_path / f"images/{number}.png", levels, rng) for number, levels in enumerate(kinds)]
    rows = [{"image": image, "labels": ";".join(own)} for image, own in zip(images[:60], truth, strict=False)]
    run = vtssl.pretrain(adapt(small(deep_siglip, as_csv(tmp_path / "a.csv", rows)), tmp_path / "run"))
    found = vtssl.load(run).predict(images[60:])
    assert [set(own["labels"]) for own in found] == list(map(set, truth[60:]))


def test_one_image_of_each_class_gives_a_classifier_without_thresholds(deep_siglip, new, tmp_path):
    model = vtssl.load(vtssl.pretrain(adapt(small(deep_siglip, folders(tmp_path / "data", 1)), tmp_path / "run")))
    assert by_folder(model.predict(new))["cat"] == ["cat"] * 20
    with pytest.raises(vtssl.Error, match="held-out images"):
        model.predict(new, allow_none=True)


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["best", "last"])
def test_blocks_that_train_are_judged_by_balanced_accuracy_and_resume_exactly(keep, deep_siglip, new, tmp_path):
    settings = small(deep_siglip, folders(tmp_path / "data", 40)) | {"train.steps": 30, "train.keep": keep}
    settings |= {"data.val_share": 0.25, "train.lr": 3e-3, "train.checkpoint_every": 4, "train.patience": None}
    unbroken = vtssl.pretrain(adapt(settings, tmp_path / "unbroken"))
    crash(adapt(settings, tmp_path / "run"), at=9)
    assert_same_weights(vtssl.pretrain(adapt(settings, tmp_path / "run")), unbroken)
    assert "val_balanced_accuracy" in Run(unbroken).read_metrics()[-1]
    assert by_folder(vtssl.load(unbroken).predict(new))["dog"] == ["dog"] * 20


def test_a_linear_probe_has_thresholds_too(deep_siglip, new, command, tmp_path):
    data = ["--data.train", folders(tmp_path / "data", 20), "--data.val_share", 0.4]
    assert command("linear-eval", deep_siglip, *data, "--out", "probed").code == 0
    found = by_folder(json.loads(command("classify", "probed", "--images", new, "--json", "--allow-none").out))
    assert found["other"] == [None] * 20
    assert found["dog"].count("dog") > 10
