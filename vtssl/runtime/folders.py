"""The main process's folders, for machines that have disks of their own. Every process must enter these."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vtssl.runtime.distributed import Processes

_BYTES_AT_ONCE = 2**26


@contextmanager
def from_main(folder: Path, processes: Processes) -> Iterator[Path]:
    """`folder` where it is the very one that the main process has, and elsewhere a temporary copy of that."""
    is_seen = _listing(folder) == processes.on_main(lambda: _listing(folder))
    if all(processes.collect(is_seen)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as own:
        # The processes of a machine share one copy.
        offered = processes.collect(None if is_seen else own)
        copy = folder if is_seen else next(Path(path) for path in offered if path and Path(path).exists())
        _send(folder, 0, copy if copy == Path(own) else None, processes)
        processes.collect(None)
        yield copy


@contextmanager
def to_main(folder: Path, processes: Processes) -> Iterator[Path]:
    """A folder to write to, whose files are in the main process's `folder` afterwards."""
    sign = folder / processes.broadcast(uuid.uuid4().hex)
    processes.on_main(lambda: sign.mkdir(parents=True))
    seen = processes.collect(sign.exists())
    processes.on_main(sign.rmdir)
    with tempfile.TemporaryDirectory() as own:
        yield folder if seen[processes.rank] else Path(own)
        for rank in (rank for rank, is_seen in enumerate(seen) if not is_seen):
            _send(Path(own), rank, folder if processes.is_main else None, processes)


def _listing(folder: Path) -> dict[Path, tuple[int, int]]:
    files = {file.relative_to(folder): file.stat() for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: (about.st_size, about.st_mtime_ns) for name, about in files.items()}


def _send(source: Path, sender: int, target: Path | None, processes: Processes) -> None:
    """Copies the `sender`'s files to each process that has a `target`."""
    is_sender = processes.rank == sender
    for name, (size, _) in processes.broadcast(_listing(source) if is_sender else {}, sender).items():
        with ExitStack() as files:
            reading = files.enter_context((source / name).open("rb")) if is_sender else None
            if target:
                (target / name).parent.mkdir(parents=True, exist_ok=True)
            writing = target and files.enter_context((target / name).open("wb"))
            for _ in range(0, size, _BYTES_AT_ONCE):
                data = processes.broadcast(reading.read(_BYTES_AT_ONCE) if reading else b"", sender)
                if writing:
                    writing.write(data)
