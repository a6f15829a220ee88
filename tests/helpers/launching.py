"""Real processes for tests. They meet on loopback, and none outlives its test."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

from support import ROOT
from torch.distributed import TCPStore

PRETRAIN = ROOT / "scripts/pretrain.py"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}


@contextmanager
def started(*command, env=None):
    """In a process group of its own, with its workers."""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"OMP_NUM_THREADS": "1"} | ON_THE_CPU | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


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
        yield [stack.enter_context(started(sys.executable, *arguments, env=shared | place)) for place in places]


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
