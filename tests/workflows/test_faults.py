"""Commands that meet, are stopped, or run out of room."""

import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from crashing import crash
from manifests import as_csv, png
from support import full_disk, tiny

import vtssl
from vtssl.formats.files import locked
from vtssl.network.model import Model
from vtssl.reporting.plots import sweep_plot
from vtssl.reporting.summary import summarise

RESUMABLE = {"train.checkpoint_every": 1, "data.workers": 0}


@pytest.mark.parametrize("change", ["another image", "one byte", "two swapped"])
def test_a_run_does_not_resume_on_replaced_images(change, own_scenes, tmp_path):
    crash(config := tiny(own_scenes, tmp_path / "run", RESUMABLE), at=2)
    first, second = sorted((own_scenes / "train2017").iterdir())[:2]
    before = first.read_bytes(), second.read_bytes()
    flipped = before[0][:-9] + bytes([before[0][-9] ^ 1]) + before[0][-8:]
    after = {"another image": (png(0), before[1]), "one byte": (flipped, before[1]), "two swapped": before[::-1]}
    first.write_bytes(after[change][0]), second.write_bytes(after[change][1])
    with pytest.raises(vtssl.Error, match=f"such as .*({first.name}|{second.name}), have changed"):
        vtssl.pretrain(config)
    first.write_bytes(before[0]), second.write_bytes(before[1])
    assert vtssl.load(vtssl.pretrain(config))


def test_a_run_resumes_once_its_unreadable_images_are_mended(own_scenes, tmp_path, caplog):
    image = next((own_scenes / "train2017").iterdir())
    whole = image.read_bytes()
    image.write_bytes(whole[:20])
    crash(config := tiny(own_scenes, tmp_path / "run", RESUMABLE | {"train.steps": 6}), at=5)
    image.write_bytes(whole)
    vtssl.pretrain(config)
    assert "since some were unreadable before" in caplog.text


def test_a_second_evaluation_is_told_or_goes_elsewhere(own_run, command):
    with locked(own_run, "", ".evaluation.lock"):
        for name in ("evaluate", "linear-eval", "information"):
            second = command(name, own_run)
            assert (second.code, "Another evaluation is writing" in second.err) == (2, True)
        assert command("linear-eval", own_run, "--out", "elsewhere").code == 0


def test_results_can_go_elsewhere_and_leave_the_run_as_it_is(own_run, trained, tmp_path, command):
    def state():
        return {path: path.stat().st_mtime_ns for path in [own_run, *own_run.rglob("*")]}

    before = state()
    assert command("evaluate", own_run, "--out", "results").code == 0
    assert state() == before
    assert "start_mean_recall" in (tmp_path / "results/eval/retrieval.json").read_text()
    assert "Linear probe" in (tmp_path / "results/report.html").read_text()
    assert "holds another run" in command("evaluate", own_run, "--out", trained).err


def test_a_folder_that_cannot_be_written_is_named_before_any_work(own_run, command, monkeypatch):
    monkeypatch.delattr("vtssl.network.loading.restore_model")
    # Permissions would not stop root.
    refused = command("evaluate", own_run, "--out", own_run / "config.yaml" / "results")
    assert (refused.code, "cannot be written" in refused.err, "--out" in refused.err) == (2, True, True)


def test_of_two_embeds_to_one_file_the_later_is_told(trained, tmp_path, command, monkeypatch):
    (tmp_path / "a.txt").write_text("a star\n")
    (tmp_path / "b.txt").write_text("a circle\na square\n")
    project, inner = Model.project, []

    def meanwhile(self, z, side):
        if len(z) == 1:
            inner.append(command("embed", trained, "--texts", "b.txt", "--out", "z.npz"))
        return project(self, z, side)

    monkeypatch.setattr(Model, "project", meanwhile)
    outer = command("embed", trained, "--texts", "a.txt", "--projected", "--out", "z.npz")
    assert (inner[0].code, outer.code, "Another command has written z.npz" in outer.err) == (0, 2, True)
    assert np.load("z.npz")["ids"].tolist() == ["a circle", "a square"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "b.txt", "z.npz"]


@pytest.mark.parametrize("lines", [300, 3000])
def test_one_long_line_does_not_pad_all_others(lines, trained, tmp_path, command):
    texts = ["word " * 20_000 + "end", *(f"query {n}" for n in range(lines))]
    (tmp_path / "q.txt").write_text("\n".join(texts))
    assert "holds only the first" in command("embed", trained, "--texts", "q.txt", "--out", "z.npz").err
    ids = np.load("z.npz")["ids"]
    assert (ids[1:].tolist(), texts[0].startswith(ids[0]), ids.nbytes <= 2**24) == (texts[1:], True, True)


@pytest.mark.parametrize("kind", ["timm", "transformers", "sentence-transformers"])
def test_a_full_disk_in_an_export_gives_one_line_and_leaves_nothing(kind, trained, aligned, tmp_path, command):
    model = aligned("siglip") if kind.startswith("sentence") else trained
    with full_disk(8000):
        failed = command("export", model, "--format", kind, "--out", "out")
    assert (failed.code, "out cannot be written" in failed.err.splitlines()[-1]) == (1, True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
@pytest.mark.parametrize("where", ["represent", "__init__"])
def test_running_out_of_memory_gives_one_line_and_leaves_nothing(
    allocate, where, trained, tmp_path, command, monkeypatch
):
    (tmp_path / "a.txt").write_text("a star\n")
    monkeypatch.setattr(Model, where, lambda *_, **__: allocate(2**58))
    failed = command("embed", trained, "--texts", "a.txt", "--out", "z.npz")
    assert (failed.code, failed.err.startswith("vtssl: Out of memory"), failed.err.count("\n")) == (1, True, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embed", "export", "prepare"])
def test_sigterm_leaves_no_partial_file(name, trained, tmp_path):
    (tmp_path / "texts.txt").write_text("a star beside a circle\n" * 10**6)
    own = {
        "embed": [trained, "--texts", "../texts.txt", "--out", "out.npz"],
        "export": [trained, "--format", "onnx", "--out", "out"],
        "prepare": ["scenes", "--out", "out"],
    }
    (folder := tmp_path / "work").mkdir()
    with subprocess.Popen([sys.executable, "-m", "vtssl", name, *own[name]], cwd=folder) as process:
        while not any(folder.iterdir()) and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list(folder.iterdir())) == (128 + signal.SIGTERM, [])


@pytest.mark.parametrize("values", [["$x_1$", "b"], ["$\\nonsense{$", "$y$"], ["a\x1b[2J", "b"]])
@pytest.mark.parametrize("key", [None, "probe.prompt", "image.options.$k$"])
def test_a_sweeps_values_stay_text_in_its_plot(key, values):
    about = {"panel": "", "seed": 0, "epochs": 1, "steps": None, "measure": ["linear.top1"], "failure": None}
    rows = [
        about | {"variant": "" if key else value, "point": {key: value} if key else {}, "figures": {"linear.top1": 0.5}}
        for value in values
    ]
    (summary,) = summarise(rows)
    shown = {element.text for element in ElementTree.fromstring(sweep_plot(summary)).iter()}
    assert shown >= {value.replace("\x1b", r"\x1b") for value in filter(None, [*values, key])}


@pytest.mark.parametrize("code", ["\x1b[2J", "\x1b]0;title\x07", "\x9b31m"])
def test_control_codes_in_labels_and_names_do_not_reach_the_terminal(code, own_run, tmp_path, command):
    rows = [{"image": f"{n}{code}.png", "caption": f"tile {n}", "label": f"{'aAb'[n % 3]}{code}"} for n in range(60)]
    for n, row in enumerate(rows[1:]):
        (tmp_path / row["image"]).write_bytes(png(n))
    data = ["--data.train", as_csv(tmp_path / f"m{code}.csv", rows), "--data.val_share", 0.3]
    for words in (["linear-eval", own_run, *data], ["check-data", "--config", "demo", *data], ["evaluate", code]):
        done = command(*words)
        assert code[0] not in done.out + done.err
        assert ascii(code)[1:-1] in done.out + done.err
