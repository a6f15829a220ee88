"""No state of the loader's workers may hang a run."""

import multiprocessing
import os
import pickle
import resource
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from launching import finish, forked, steps_logged, wait_until
from support import assert_same_weights, metrics, python, serving, settings_file, tiny, tiny_views

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.network.towers.resize import Resize
from vtssl.settings.sections import Data
from vtssl.tasks.augmentation.resized import ResizedImageCache
from vtssl.training import loader, workers
from vtssl.training.validation import Validation
from vtssl.workflows.prepare import pack_shards

TWO = {"data.workers": 2}


@pytest.fixture(autouse=True)
def forking():
    """These tests hand workers functions that cannot be pickled."""
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def checkpoints(run):
    return [int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*")]


def test_short_shared_memory_trains_the_same_weights_and_names_the_remedy(scenes, tmp_path, monkeypatch, caplog):
    def start(worker, start=workers._start):
        start(worker)
        sys.dont_write_bytecode = True  # It would be cut too.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))  # Shared memory is a file.

    workers._warn_of_short_memory.cache_clear()
    expected = vtssl.pretrain(tiny(scenes, tmp_path / "plenty", TWO))
    assert "--shm-size" not in caplog.text
    monkeypatch.setattr(workers, "_start", start)
    assert_same_weights(vtssl.pretrain(tiny(scenes, tmp_path / "short", TWO)), expected)
    assert caplog.text.count("--shm-size") == 1


class Failing:
    """A transform that does something else from the 40th image that its worker sees."""

    def __init__(self, failure):
        self.failure, self.calls = failure, 0

    def __call__(self, image):
        self.calls += 1
        return self.failure() if self.calls >= 40 else image


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "worker has died"),
        (lambda: os.kill(os.getpid(), signal.SIGBUS), "--shm-size"),
        (lambda: os._exit(0), "worker has died"),
        (lambda: time.sleep(600), "no batch for 3 seconds"),
        (lambda: None, "^transform returned a NoneType"),
    ],
)
def test_a_dead_or_stuck_worker_ends_the_run_with_a_message(scenes, tmp_path, monkeypatch, failure, message):
    monkeypatch.setattr(loader, "STUCK_AFTER", 3)
    monkeypatch.setattr(loader, "SECONDS_FOR_A_ROW", 0)
    before = set(psutil.Process().children())
    with pytest.raises(vtssl.Error, match=message):
        vtssl.pretrain(tiny(scenes, tmp_path, {"data.workers": 1}), transform=Failing(failure))
    assert set(psutil.Process().children()) <= before
    if "no batch" in message:
        assert checkpoints(tmp_path) == [2]


@pytest.mark.slow
@pytest.mark.parametrize("stuck", ["worker", "own read"])
def test_sigterm_saves_and_ends_a_run_that_waits_for_data(scenes, tmp_path, stuck):
    run, pause = tmp_path / "run", tmp_path / "pause"
    changes = {"train.steps": 10_000, "train.validate_every": 9999, "data.workers": int(stuck == "worker")}
    script = f"""
import multiprocessing, os, sys, time, vtssl
multiprocessing.set_start_method("fork")
from vtssl.cli.failures import exit_code_of
transform = lambda image: time.sleep(600) if os.path.exists({str(pause)!r}) else image
sys.exit(exit_code_of(lambda: vtssl.pretrain(vtssl.Config.load(sys.argv[1]), transform=transform)))
"""
    with forked("-c", script, settings_file(tiny(scenes, run, changes), tmp_path / "t.yaml")) as process:
        wait_until(lambda: steps_logged(run) >= 2, process)
        pause.touch()
        time.sleep(1)
        process.terminate()
        output = finish(process, 130)
    assert ("Stopped and saved" in output, "Traceback" in output) == (True, False)
    assert checkpoints(run) == [steps_logged(run)]


@pytest.mark.slow
def test_sigterm_ends_a_script_whose_shard_server_stalls_before_the_first_batch(scenes, tmp_path):
    pack_shards(Data(root=str(scenes)), tmp_path / "shards", 99)
    script = "import sys, vtssl; vtssl.pretrain(vtssl.Config.load(sys.argv[1]))"
    with serving(tmp_path / "shards") as server:
        changes = {"data.train": f"{server.url}/train-000000.tar", "data.workers": 1}
        # The first reading is for the vocabulary, and the second for the batches.
        server.stalls = lambda: server.requests.count(("train-000000.tar", 0)) > 1
        config = settings_file(tiny(None, tmp_path / "run", changes), tmp_path / "t.yaml")
        with forked("-c", script, config) as process:
            wait_until(server.stalls, process)
            process.terminate()
            assert "Stopped and saved at step 0" in process.communicate(timeout=50)[0]


def test_a_validation_that_fails_is_saved_and_resumes_as_the_unbroken_run(scenes, tmp_path, monkeypatch):
    def stuck(*_):
        raise vtssl.Error("A data loader worker has given no batch.")

    changes = {"train.steps": 10, "train.keep": "best"}
    with monkeypatch.context() as patch, pytest.raises(vtssl.Error, match="no batch"):
        patch.setattr(Validation, "__call__", stuck)
        vtssl.pretrain(tiny(scenes, tmp_path / "run", changes))
    assert checkpoints(tmp_path / "run") == [5]
    runs = [vtssl.pretrain(tiny(scenes, tmp_path / name, changes)) for name in ("run", "whole")]
    assert_same_weights(*runs)
    assert len({(run / "model/kept.json").read_text() for run in runs}) == 1


def test_the_same_workers_serve_every_validation(scenes, tmp_path, monkeypatch):
    def start(worker, start=workers._start):
        start(worker)
        (tmp_path / f"worker-{os.getpid()}").touch()

    monkeypatch.setattr(workers, "_start", start)
    runs = [vtssl.pretrain(tiny(scenes, tmp_path / str(n), {"data.workers": n, "train.steps": 14})) for n in (0, 2)]
    assert len(list(tmp_path.glob("worker-*"))) == 4
    losses = [[row["val_loss"] for row in metrics(run) if "val_loss" in row] for run in runs]
    assert len(losses[0]) == 3
    assert losses[0] == losses[1]


def test_held_images_reach_a_spawned_worker_as_a_file(drawings):
    records = Splits(Data(root=str(drawings))).train
    held = ResizedImageCache(Resize(64, "bilinear"), False)
    held.hold(records, show=False)
    sent = pickle.dumps(held)
    assert len(sent) < len(records) * 3 * 64**2 / 20
    assert isinstance((received := pickle.loads(sent))._held, np.memmap)
    assert received(records.image(5)).equal(held(records.image(5)))


@pytest.mark.slow
def test_spawned_workers_train_the_same_weights_and_say_what_they_cannot_take(drawings, tmp_path):
    (script := tmp_path / "spawning.py").write_text("""
import multiprocessing, sys, vtssl
if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    vtssl.pretrain(vtssl.Config.load(sys.argv[1]))
    vtssl.pretrain(vtssl.Config.load(sys.argv[1], {"out": sys.argv[2]}), transform=lambda image: image)
""")
    config = settings_file(tiny_views(drawings, tmp_path / "spawned", {"data.workers": 1}), tmp_path / "tiny.yaml")
    done = python(script, config, tmp_path / "other")
    assert "Define the transform at the top of a module" in done.stderr
    assert_same_weights(tmp_path / "spawned", vtssl.pretrain(tiny_views(drawings, tmp_path / "alone")))
