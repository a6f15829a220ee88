"""Two machines: network namespaces that a veth pair joins, each with a disk of its own at the same path."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from launching import PRETRAIN, finish, started, steps_logged, wait_until
from stepping import EXACT
from support import ROOT, column, settings_file, tiny

import vtssl

pytestmark = pytest.mark.slow

SETTINGS = EXACT | {"train.steps": 24, "train.batch_size": 15, "train.lr": 1e-4, "train.checkpoint_every": 4}
HOLD = ["sh", "-c", "echo up; exec sleep 1200"]
SHARDED = ["--use_fsdp", "--fsdp_version", "2"]


class Machine:
    """Nothing outside the pair can reach it, so the launcher may listen on every interface."""

    def __init__(self, rank, holder, disk, path):
        self.rank, self.holder, self.disk, self.path = rank, holder, disk, path
        self.enter = ["nsenter", "--target", holder.pid, "--user", "--net", "--mount", "--preserve-credentials"]

    def run(self, *command):
        subprocess.run(list(map(str, [*self.enter, *command])), check=True)

    @contextmanager
    def launched(self, *options, script=PRETRAIN):
        launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "docs/launch/several-machines.yaml"]
        place = ["--num_processes", 2, "--machine_rank", self.rank, "--main_process_ip", "10.0.0.1", *options]
        own = {"GLOO_SOCKET_IFNAME": f"veth{self.rank}", "TMPDIR": str(self.path / "tmp")}
        command = [*self.enter, sys.executable, *launcher, *place, script, "--config", self.path / "settings.yaml"]
        with started(*command, env=own) as process:
            try:
                yield process
            finally:
                kill(process)


def kill(launcher):
    """The launcher gives its process a group of its own."""
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(launcher.pid).children(recursive=True) if launcher.poll() is None else ():
            process.kill()
    launcher.kill()


@pytest.fixture
def machines(scenes, tmp_path):
    first = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    missing = [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]
    why = f"{missing[0]} is not installed" if missing else subprocess.run([*first, "true"], capture_output=True).stderr
    if why:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Network namespaces cannot be made: {why}")
    (path := tmp_path / "disk").mkdir()
    with ExitStack() as stack:
        pair = []
        for rank in range(2):
            disk = shutil.copytree(scenes, tmp_path / f"disk{rank}/data").parent
            (disk / "tmp").mkdir()
            settings_file(tiny(path / "data", path / "run", SETTINGS), disk / "settings.yaml")
            making = [*pair[0].enter, "unshare", "--net", "--mount"] if pair else first
            holder = stack.enter_context(started(*making, *HOLD))
            assert holder.stdout.readline() == "up\n"
            pair.append(Machine(rank, holder, disk, path))
        pair[0].run("ip", "link", "add", "veth0", "type", "veth", "peer", "name", "veth1", "netns", pair[1].holder.pid)
        for machine in pair:
            machine.run("mount", "--bind", machine.disk, path)
            machine.run("ip", "address", "add", f"10.0.0.{machine.rank + 1}/24", "dev", f"veth{machine.rank}")
            for link in ("lo", f"veth{machine.rank}"):
                machine.run("ip", "link", "set", link, "up")
        yield pair


@pytest.fixture(scope="module")
def losses(scenes, tmp_path_factory):
    return column(vtssl.pretrain(tiny(scenes, tmp_path_factory.mktemp("alone"), SETTINGS)), "loss")


@pytest.fixture
def pausing(tmp_path):
    """pretrain.py, which waits at step 10 for as long as the file `wait` is there, and takes 12 seconds as silence."""
    (tmp_path / "wait").touch()
    (script := tmp_path / "pausing.py").write_text(
        "import os, sys, time\nfrom vtssl.cli import main\nfrom vtssl.runtime import launch\n"
        "from vtssl.training.step import Step\n"
        "call, launch.MOST_SILENCE = Step.__call__, 12\n"
        "def pausing(self, batch, step, *rest):\n"
        f"    while step == 10 and os.environ['RANK'] == '1' and os.path.exists({str(tmp_path / 'wait')!r}):\n"
        "        time.sleep(0.1)\n"
        "    return call(self, batch, step, *rest)\n"
        "Step.__call__ = pausing\n"
        "sys.exit(main(['pretrain', *sys.argv[1:]]))\n"
    )
    return script


def words(output):
    return " ".join(output.split())


def resume(machines, losses, *options):
    with machines[0].launched(*options) as first, machines[1].launched(*options) as second:
        assert "Resuming from" in finish(first)
        finish(second)
    assert column(machines[0].disk / "run", "loss") == pytest.approx(losses, abs=1e-4)
    assert not (machines[1].disk / "run/checkpoints").exists()
    assert not list(machines[1].disk.glob("tmp/**/*.safetensors"))


def test_a_cut_link_ends_both_machines_and_the_run_resumes_with_the_losses_of_one(machines, losses, pausing):
    run = machines[0].disk / "run"
    with machines[0].launched(script=pausing) as first, machines[1].launched(script=pausing) as second:
        wait_until(lambda: steps_logged(run) == 10, first)
        with pytest.raises(subprocess.TimeoutExpired):  # A slow process is not a silent machine.
            first.wait(15)
        machines[1].run("ip", "link", "set", "veth1", "down")
        pausing.with_name("wait").unlink()
        for launcher in (first, second):
            assert "cannot be reached" in words(finish(launcher, 1))
    machines[1].run("ip", "link", "set", "veth1", "up")
    resume(machines, losses)


def test_a_dead_machine_ends_the_other_and_a_run_that_accelerate_shards_resumes(machines, losses, pausing):
    run = machines[0].disk / "run"
    with (
        machines[0].launched(*SHARDED, script=pausing) as first,
        machines[1].launched(*SHARDED, script=pausing) as second,
    ):
        wait_until(lambda: steps_logged(run) == 10, first)
        machines[0].run("ip", "link", "set", "veth0", "down")  # First, since a dead machine says no goodbye.
        kill(first)
        pausing.with_name("wait").unlink()
        assert "cannot be reached" in words(finish(second, 1))
    machines[0].run("ip", "link", "set", "veth0", "up")
    resume(machines, losses, *SHARDED)
    assert len(list(run.glob("checkpoints/step-00000024/optimizer/*"))) == 2


def test_machines_whose_data_differ_are_refused_before_the_first_step(machines):
    max((machines[1].disk / "data/train2017").iterdir()).unlink()
    with machines[0].launched() as first, machines[1].launched() as second:
        for launcher in (first, second):
            assert "do not have the same training data" in words(finish(launcher, 1))
    assert not steps_logged(machines[0].disk / "run")
