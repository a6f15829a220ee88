"""Feeds mutated inputs to one of vtssl's own parsers, which must give a result or an `Error`, and soon.

For a long run, with limits on time and memory: python tests/helpers/fuzzing.py PARSER MINUTES
"""

import logging
import random
import resource
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from vtssl.data.sources.formats import open_source
from vtssl.data.sources.listing import Request
from vtssl.data.sources.readers.cells import captions_in, label_names
from vtssl.data.sources.shards.catalogue import catalogues, names_shards
from vtssl.errors import Error
from vtssl.registry import Needs
from vtssl.settings.schema import presets
from vtssl.settings.sweeps import read_sweep

_PIECES = [*"\"'\\,;|\t\n\r []{}()#:-*&!?%@`=<>/.0", "\0", "\ufeff", "é", "😀", "\u2028", "²", "\ud83d", "..", "9" * 30]
_PIECES += ["None", "null", "nan", r"\u", r"\x", r"\N{", "split", "train", "test", "image", "caption", "label", "a.jpg"]
_PIECES += [
    "&a ",
    "*a",
    "<<: ",
    "!!",
    "!!int ",
    "!!timestamp ",
    "!!set ",
    "? ",
    "1e999",
    ".nan",
    "2020-13-45",
    "\n  ",
    "~",
]


def header(text, folder):
    (path := folder / "m.csv").write_bytes(text.encode(errors="replace"))
    for needs in (Needs(images=True, texts=True), Needs(texts=True)):
        with suppress(Error):
            for read in open_source(str(path), Request(needs=needs, images=str(folder)), "data.train").values():
                read().records()


def cell(text, folder):
    assert all(isinstance(caption, str) for caption in captions_in(text))
    # `Columns` explains a TypeError, with the row.
    with suppress(TypeError):
        assert all(isinstance(label, str) for separator in (",;|", None) for label in label_names(text, separator))


def shard_range(text, folder):
    # A command line cannot hold these.
    source = f"{folder}/{text}".replace("\0", "").encode(errors="replace").decode()
    if names_shards(source):
        catalogues(source)


def sweep(text, folder):
    (path := folder / "sweep.yaml").write_bytes(text.encode(errors="replace"))
    for one in read_sweep(str(path), {}, None, None).cells:
        assert one.folder.parts[-1] == f"seed-{one.config.seed}"


_SWEEP = "title: t\nseeds: [0]\nsettings: {preset: demo, train: {lr: 0.1}}\nmeasure: [linear.top1]\n"
PARSERS = {
    "header": (
        header,
        [
            'image,caption,label,split\na.jpg,"a dog, wet",dog|pet,train\n/srv/b.jpg,"[\'x\', None]",,test\n',
            'Export 2020\n\nFile Name;Text;caption2\n"a.jpg" ;"two\nlines";x\n',
            'filepath\ttitle\nC:\\x\\a.jpg\t"open quote\nb.jpg\tcat\n',
        ],
    ),
    "cell": (
        cell,
        [r'["a dog \ud83d\ude00", "x\/y"]', "['a dog', None, \"it's\"]", "['a' 'b'\n 'c']", "[1 2 3]", "{a,b}"],
    ),
    "shard range": (shard_range, ["train-{000..015}.tar", "{a,b-{1..9..2}}/{a..f}.tar", "*-{train,test}.tar"]),
    "sweep": (
        sweep,
        [
            _SWEEP + "grid: {objective.inverse: [0, 0.1], image.options.depth: [1]}\n",
            _SWEEP + "panels:\n  a:\n    variants:\n      x: {head.dim: 8}\n      y:\n    curve: []\n",
            min((path.read_text() for path in presets("sweeps").values()), key=len),
        ],
    ),
}


def mutated(text, rng):
    for _ in range(rng.choice([1, 1, 2, 3, 8])):
        start = rng.randrange(len(text) + 1)
        stop = min(len(text), start + rng.choice([0, 0, 1, 2, 5, 20]))
        new = rng.choice(["", rng.choice(_PIECES), rng.choice(_PIECES), text[start:stop]])
        text = text[:start] + new * rng.choice([1] * 8 + [2, 3, 40, 2000]) + text[stop:]
    return text[:100_000]


def attempt(name, number, folder):
    (parse, examples), rng = PARSERS[name], random.Random(number)
    text = mutated(rng.choice(examples), rng)
    try:
        with suppress(Error, OSError):  # The commands print both as one line.
            parse(text, folder)
    except BaseException as error:
        error.add_note(f"Input {number}: {text[:300]!r}")
        raise


def _too_slow(*_):
    raise SystemExit("It took more than 20 seconds of processor time.")


if __name__ == "__main__":
    logging.disable()
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
    signal.signal(signal.SIGPROF, _too_slow)
    end, count, failures = time.monotonic() + 60 * float(sys.argv[2]), 0, set()
    with tempfile.TemporaryDirectory() as scratch:
        while time.monotonic() < end:
            signal.setitimer(signal.ITIMER_PROF, 20)
            try:
                attempt(sys.argv[1], count := count + 1, Path(scratch))
            except (Exception, SystemExit) as failure:
                if (kind := f"{type(failure).__name__}: {str(failure)[:25]}") not in failures:
                    print(repr(failure)[:200], *failure.__notes__, flush=True)
                failures.add(kind)
    print(f"{count:,} inputs, and {len(failures)} kinds of failure.")
    sys.exit(bool(failures))
