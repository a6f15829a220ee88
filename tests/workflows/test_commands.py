import json
import os
import pty
import re
import shlex
import shutil
import socket
import subprocess
import sys

import pytest
import yaml
from support import ROOT, edit_json, python, serving, settings_file, tiny

import vtssl
from vtssl.network.towers.resize import Resize
from vtssl.workflows.demo import demo


@pytest.fixture
def small(scenes, tmp_path):
    return ["--config", settings_file(tiny(scenes, "run"), tmp_path / "tiny.yaml")]


@pytest.mark.slow
def test_the_scripts_pretrain_and_probe(small, tmp_path):
    launch = ["-m", "accelerate.commands.launch", "--num_processes", "1", ROOT / "scripts/pretrain.py"]
    screen, terminal = pty.openpty()
    command, env = [sys.executable, *launch, *small, "--out", "runs/coco"], os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, cwd=tmp_path, env=env, stdout=terminal, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stderr
    assert (os.read(screen, 99), "Pretraining" in done.stderr) == (b"runs/coco\r\n", True)
    os.close(screen)
    os.close(terminal)
    done = python(ROOT / "scripts/linear_eval.py", cwd=tmp_path)
    result = json.loads((tmp_path / "runs/coco/eval/linear.json").read_text())
    assert f"{result['micro_roc_auc']:.4f}" in done.stdout
    assert f"{result['baseline_micro_roc_auc']:.4f}" in done.stdout


def test_help_and_mistaken_keys_do_not_wait_for_torch():
    program = "import sys, vtssl.cli as c; c.main(['pretrain', '--sed', '1']); print('torch' in sys.modules)"
    done = python("-c", program)
    assert (done.stdout, done.stderr) == ("False\n", "vtssl: There is no setting sed. Did you mean seed?\n")


def test_a_later_config_or_flag_wins(command, small, tmp_path):
    flags = ["--train.steps", 9, *small, "--seed", 1, "--seed=2", "--image.frozen", "--text.options.hidden_size", 8]
    assert command("pretrain", *flags).code == 0
    saved = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (saved["train"]["steps"], saved["seed"], saved["image"]["frozen"]) == (4, 2, True)
    assert (saved["text"]["options"]["hidden_size"], saved["text"]["options"]["num_hidden_layers"]) == (8, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.root", "nowhere"], "vtssl prepare coco --out"),
        (["--train.batchsize", 8], "Did you mean train.batch_size?"),
        (["--train.batch_size", 73], "Set --train.batch_size 72 or less"),
        (["--image.name", "resnet51x"], "Did you mean resnet51q?"),
        (["--image.options.colour", 1], "check image.options"),
        (["--text.options.hiden_size", 1], "Did you mean hidden_size?"),
        (["--objective.contrastive", 0, "--objective.inverse", 0], "Every term is off"),
        (["--config", "absent.yaml"], "coco, coco-captioning"),
    ],
)
def test_a_mistake_exits_2_with_its_remedy_and_does_not_spoil_the_folder(command, small, flags, message):
    done = command("pretrain", *small, *flags)
    assert (done.code, done.out) == (2, "")
    assert message in done.err
    assert command("pretrain", *small, "--train.steps", 0).code == 0


def test_a_batch_larger_than_the_data_is_fine_with_no_step_to_take(command, small):
    assert command("pretrain", *small, "--train.batch_size", 1000, "--train.steps", 0).code == 0


@pytest.mark.slow
def test_an_unreachable_hub_is_told_from_an_unknown_model(small, tmp_path):
    def attempt(endpoint, *flags):
        hub = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "empty")}
        done = python("-m", "vtssl", "pretrain", *small, *flags, env=hub, cwd=tmp_path)
        assert done.returncode == 2
        assert "Traceback" not in done.stderr
        return done.stderr

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        flags = ["--image.name", "resnet18.a1_in1k", "--image.pretrained"]
        assert "hub cannot be reached" in attempt(f"http://127.0.0.1:{closed.getsockname()[1]}", *flags)
    with serving(tmp_path) as server:
        assert "neither a folder nor a model" in attempt(server.url, "--text.name", "nobody/nothing")


def test_evaluate_writes_flat_results_that_name_their_split(command, own_run):
    done = command("evaluate", own_run)
    linear, retrieval = (json.loads((own_run / f"eval/{name}.json").read_text()) for name in ("linear", "retrieval"))
    assert linear == vtssl.linear_eval(own_run)
    assert (linear["split"], linear["images"], linear["train_images"], linear["step"]) == ("val", 24, 72, 10)
    assert (retrieval["split"], retrieval["images"], retrieval["captions"]) == ("val", 24, 72)
    assert f"{linear['average_precision/star']:.2f} star" in done.out
    assert f"{retrieval['image_to_text_r10']:.4f}" in done.out


def test_the_validation_labels_have_no_say_in_the_penalty(own_run, own_scenes):
    before = vtssl.linear_eval(own_run)
    edit_json(
        own_scenes / "annotations/instances_val2017.json",
        lambda content: [entry.update(category_id=1 + entry["id"] % 2) for entry in content["annotations"]],
    )
    after = vtssl.linear_eval(own_run, {"data.root": own_scenes})
    assert after["penalty"] == before["penalty"]
    assert (after["classes_without_positives"], after["average_precision/star"]) == (6, None)


def test_without_labels_there_is_retrieval_and_no_probe(command, own_run, own_scenes):
    for path in own_scenes.glob("annotations/instances_*"):
        path.unlink()
    vtssl.linear_eval(own_run)
    assert list(vtssl.evaluate(own_run, {"data.root": own_scenes})) == ["retrieval"]
    assert [path.parent.name for path in own_run.glob("eval/*/linear.json")] == ["earlier"]
    assert not (own_run / "eval/linear.json").exists()
    done = command("linear-eval", own_run, "--data.root", own_scenes)
    assert (done.code, "instances_" in done.err) == (2, True)


def test_evaluation_refuses_what_it_cannot_do(command, own_run):
    assert "There is no run in runs/coco" in command("linear-eval").err
    assert "fixed when the run was trained" in command("evaluate", own_run, "--image.name", "resnet18").err
    shutil.rmtree(own_run / "model")
    assert "has not finished" in command("evaluate", own_run).err


@pytest.mark.slow
def test_the_demo_learns_the_shapes_and_their_words(tmp_path):
    config = vtssl.Config.load("demo", {"out": tmp_path, "train.epochs": 10, "train.batch_size": 32})
    untrained, trained = demo(config, train=600, val=100).values()
    assert trained["linear"]["micro_roc_auc"] > untrained["linear"]["micro_roc_auc"] + 0.03
    assert trained["retrieval"]["text_to_image_r5"] > 4 * untrained["retrieval"]["text_to_image_r5"]


@pytest.mark.real_data
def test_imagenet_features_reach_the_reference_probe(real_data, tmp_path, monkeypatch):
    # The reference resized this way, where vtssl follows the model, to bicubic.
    scaled = Resize.scaled
    monkeypatch.setattr(Resize, "scaled", lambda own, *rest: scaled(own._replace(interpolation="bilinear"), *rest))
    towers = {"image.name": "resnet18.a1_in1k", "text.name": "google/bert_uncased_L-2_H-128_A-2"}
    config = vtssl.Config.load(
        "coco-paper", towers | {"data.root": real_data / "coco-mini", "out": tmp_path, "train.steps": 0}
    )
    result = vtssl.linear_eval(vtssl.pretrain(config), {"probe.penalty": 0.01})
    # Measured with another implementation.
    reference = {"micro_roc_auc": 0.936, "mean_average_precision": 0.542, "baseline_micro_roc_auc": 0.701}
    assert {name: result[name] for name in reference} == pytest.approx(reference, abs=0.003)


def test_the_help_of_pretrain_shows_the_common_settings_and_where_the_rest_are(command, capsys):
    def shown(flag):
        with pytest.raises(SystemExit):
            command("pretrain", flag)
        return capsys.readouterr().out

    short, whole = (set(re.findall(r"^  --([\w.]+)\s", shown(flag), re.MULTILINE)) for flag in ("--help", "--help-all"))
    assert whole - {"config"} == vtssl.Config().flat().keys() - {"preset"}
    assert (len(short - {"config"}), "--help-all" in shown("--help")) == (17, True)


def test_each_command_names_a_next_one_that_works(command, small, scenes):
    words, followed = ["check-data", *small, "--data.root", scenes], []
    while words[0] != "embed":
        done = command(*words)
        followed.append(words[0])
        words = shlex.split(done.err.splitlines()[-1].removeprefix("Next: vtssl "))
    assert command(*(scenes if word == "FOLDER" else word for word in words)).code == 0
    assert followed == ["check-data", "pretrain", "evaluate"]
