import json

import pytest
import torch
import yaml

import vtssl
from vtssl.errors import InputError
from vtssl.inference.stored_probe import StoredProbe


def check(results, files, classes, probabilities):
    found = {result["image"]: result for result in results}
    assert sorted(found) == files
    for file, row in zip(files, probabilities, strict=True):
        assert found[file]["scores"] == pytest.approx(dict(zip(classes, row.tolist(), strict=True)), abs=1e-4)
        assert (
            found[file]["score"] == found[file]["scores"][found[file]["label"]] == max(found[file]["scores"].values())
        )


@pytest.mark.slow
def test_by_class_names(command, aligned, photos, files):
    model, classes = vtssl.load(aligned("clip")), ["red_circle", "blue square"]
    done = command("classify", aligned("clip"), "--images", photos, "--classes", "red_circle, blue square,", "--json")
    logits = model.similarity(files, ["a photo of a red circle", "a photo of a blue square"], logits=True)
    check(json.loads(done.out), files, classes, logits.softmax(dim=1))
    assert model.predict(photos, classes) == json.loads(done.out)
    assert "labels" not in json.loads(done.out)[0]


def test_the_prompt_is_the_runs_unless_one_is_given(command, own_run, model, photos, files):
    config = yaml.safe_load((own_run / "config.yaml").read_text())
    config["probe"]["prompt"] = "a small {}"
    (own_run / "config.yaml").write_text(yaml.safe_dump(config))
    for start, flags in (("a small", []), ("a red", ["--probe.prompt", "a red {}"])):
        done = command("classify", own_run, "--images", photos, "--classes", "circle,square", "--json", *flags)
        logits = model.similarity(files, [f"{start} circle", f"{start} square"], logits=True)
        check(json.loads(done.out), files, ["circle", "square"], logits.softmax(dim=1))


def test_by_the_fine_tuned_layer(command, fine_tuned, photos, files):
    model = vtssl.load(fine_tuned)
    check(model.predict(files), files, model.classes, model.classify(model.encode_images(files)))
    (photos / "broken.png").write_text("no image")
    done = command("classify", fine_tuned, "--images", photos)
    assert len(done.out.splitlines()) == len(files) and "broken.png" in done.err
    assert "no text tower" in command("classify", fine_tuned, "--images", photos, "--classes", "a,b").err


@pytest.mark.parametrize("exclusive", [True, False])
def test_by_the_stored_probe(command, own_run, model, photos, files, exclusive):
    weight = torch.randn(3, model.width, generator=torch.Generator().manual_seed(0)) / 100
    bias = torch.tensor([2.0, -2.0, 3.0])
    probe = StoredProbe(weight.numpy(), bias.numpy(), ["a", "b", "c"], exclusive, "image")
    probe.write(own_run / "eval" / "probe.safetensors")
    results = json.loads(command("classify", own_run, "--images", photos, "--json").out)
    logits = model.encode_images(files) @ weight.T + bias
    check(results, files, "abc", logits.softmax(dim=1) if exclusive else logits.sigmoid())
    assert all(result.get("labels") == (None if exclusive else ["c", "a"]) for result in results)


def test_a_probe_of_another_model_is_refused(own_run, files):
    probe = StoredProbe(torch.zeros(2, 3).numpy(), torch.zeros(2).numpy(), ["a", "b"], True, "image")
    probe.write(own_run / "eval" / "probe.safetensors")
    with pytest.raises(InputError, match="not fitted to this model"):
        vtssl.load(own_run).predict(files)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], ["--classes", "linear-eval", "finetune"]),
        (["--classes", "a, a,"], ["at least two"]),
        (["--classes", ""], ["at least two"]),
        (["--classes", "a,b", "--probe.prompt", "a photo"], ["needs {}"]),
        (["--probe.prompt", "a {}"], ["without --classes"]),
    ],
)
def test_mistakes_are_explained(command, aligned, photos, arguments, words):
    done = command("classify", aligned("clip"), "--images", photos, "--json", *arguments)
    assert (done.code, done.out) == (2, "") and all(word in done.err for word in words)
