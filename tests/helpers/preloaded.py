"""Python processes that skip ten seconds of imports, by being forked from one that has done them. Linux only.

Each is a real child of the caller, with its own signals and exit code. Unlike a new interpreter it has the libraries
in `sys.modules` from its start, shares its siblings' hash seed, and is not restarted to tune the allocator. It imports
vtssl itself.
"""

import ctypes
import gc
import importlib
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

LIBRARIES = ("torch", "timm", "accelerate", "sklearn.manifold", "matplotlib.figure")
LIBRARIES += ("transformers.models.auto.modeling_auto", "transformers.models.bert.modeling_bert")
_PR_SET_CHILD_SUBREAPER = 36
_adopting = threading.Lock()


class Preloaded:
    """The process to fork from. Variables that the libraries read on import count only if they are in its `env`."""

    def __init__(self, libraries, env):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__, *libraries]
            self._process = subprocess.Popen(command, stdin=theirs, env=env, start_new_session=True)

    def close(self):
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def popen(self, command, **options):
        """As `subprocess.Popen`, for Python with a script, `-c` or `-m`."""
        return _Forked(self, command, **options)

    def fork(self, request, streams):
        reading, writing = os.pipe()
        with _adopting_orphans(), os.fdopen(reading) as answer:
            with os.fdopen(writing, "w"):
                socket.send_fds(self._socket, [json.dumps(request, default=str).encode()], [*streams, writing])
            return int(answer.read())


@contextmanager
def _adopting_orphans():
    """Meanwhile a descendant whose parent ends becomes a child of this process."""
    with _adopting:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            yield
        finally:
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class _Forked(subprocess.Popen):
    def __init__(self, preloaded, command, cwd=None, env=None, start_new_session=False, **options):
        self._preloaded = preloaded
        self._request = {"arguments": list(map(str, command[1:])), "cwd": cwd or Path.cwd()}
        self._request |= {"env": dict(env or os.environ), "new_session": start_new_session, "parent": os.getpid()}
        super().__init__(command, **options)

    def _execute_child(self, *arguments):
        """Popen has no public way to adopt a process."""
        pipes = stdin, _, _, stdout, _, stderr = arguments[10:16]
        streams = [own if given == -1 else given for own, given in enumerate((stdin, stdout, stderr))]
        self.pid, self._child_created = self._preloaded.fork(self._request, streams), True
        self._close_pipe_fds(*pipes)


def _serve():
    """Returns only in a new process, with what that was asked for."""
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, _, _ = socket.recv_fds(requests, 2**20, 4)
            if not request:
                os._exit(0)
            if not (middle := os.fork()):
                if os.fork():  # Leaves an orphan for the caller to adopt.
                    os._exit(0)
                return json.loads(request), files
            os.waitpid(middle, 0)
            for file in files:
                os.close(file)


def _settle(request, files):
    while os.getppid() != request["parent"]:
        os.kill(request["parent"], 0)  # Raises if nobody is left to adopt this process.
        time.sleep(0.001)
    if request["new_session"]:
        os.setsid()
    *streams, answer = files
    for own, stream in enumerate(streams):
        os.dup2(stream, own)
    os.write(answer, str(os.getpid()).encode())
    for file in files:
        os.close(file)
    # They remember what kind of file they had.
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, closefd=False, errors="backslashreplace")
    os.chdir(request["cwd"])
    os.environ.clear()
    # Without the variable, the command would start again as a new interpreter.
    os.environ |= {"GLIBC_TUNABLES": ""} | request["env"]
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()


def _run(first, *rest):
    folder = Path.cwd() if first in ("-c", "-m") else Path(first).parent
    sys.path[:1] = [str(folder), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-c":
        main = sys.modules["__main__"] = ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for library in sys.argv[1:]:
        importlib.import_module(library)
    gc.freeze()  # Or each process would copy every page in its first collection.
    gc.enable()
    request, files = _serve()
    _settle(request, files)
    _run(*request["arguments"])
