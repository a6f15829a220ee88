"""Real processes for tests. They meet on loopback, and none outlives its test."""

import atexit
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

from preloaded import LIBRARIES, Preloaded
from support import ROOT
from torch.distributed import TCPStore

PRETRAIN = ROOT / "scripts/pretrain.py"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
_DEFAULTS = {"OMP_NUM_THREADS": "1"} | ON_THE_CPU
_USUAL = os.environ | _DEFAULTS
_turns = itertools.count()


@contextmanager
def started(*command, env=None, popen=subprocess.Popen, stderr=subprocess.STDOUT, cwd=None):
    """In a process group of its own, with its workers."""
    with popen(
        list(map(str, command)),
        env=os.environ | _DEFAULTS | (env or {}),
        stdout=subprocess.PIPE,
        stderr=stderr,
        cwd=cwd,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _read_on_import(env):
    return {name: value for name, value in env.items() if name.startswith(("HF_", "CUDA_", "OMP_"))}


@functools.cache
def _preloaded():
    """Two, since ranks with one hash seed would always agree on the order of a set."""
    pair = [Preloaded(LIBRARIES, _USUAL) for _ in range(2)]
    for preloaded in pair:
        atexit.register(preloaded.close)
    return pair


def forked(*arguments, env=None, **options):
    """Python with these arguments, in a fraction of the time. A test of how a program starts needs `started`."""
    is_usual = _read_on_import(os.environ | _DEFAULTS | (env or {})) == _read_on_import(_USUAL)
    popen = _preloaded()[next(_turns) % 2].popen if is_usual and sys.platform == "linux" else subprocess.Popen
    return started(sys.executable, *arguments, env=env, popen=popen, **options)


def run_forked(*arguments, **options):
    """As `support.python`."""
    with forked(*arguments, stderr=subprocess.PIPE, **options) as process:
        out, err = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


@contextmanager
def ranks(count, *arguments, env=None):
    """As torchrun starts them, but around a store that listens on loopback alone."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | (env or {})
    with ExitStack() as stack:
        places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
        yield [stack.enter_context(forked(*arguments, env=shared | place)) for place in places]


def finish(process, code=0):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == code, output
    return output


def run_ranks(count, *arguments, env=None):
    with ranks(count, *arguments, env=env) as processes:
        return [finish(process) for process in processes]


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(run):
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0
