"""`vtssl prepare`: public data sets, downloaded into their official layouts."""

from pathlib import Path

import yaml

from vtssl.console import log, say_next
from vtssl.data.sources.download import Archive, fetch_and_unpack
from vtssl.formats.files import locked

DATA_SETS = yaml.safe_load(Path(__file__).with_name("archives.yaml").read_bytes())


def prepare(name: str, out: Path, mirror: str | None, year: int = 2017) -> None:
    official = DATA_SETS.get(name) or DATA_SETS[f"{name}-{year}"]
    server = (mirror or official["server"]).rstrip("/")
    with locked(out, f"Another download is filling {out}. Wait for it to end."):
        for path, size, sha256 in official["archives"]:
            fetch_and_unpack(Archive(f"{server}/{path}", size, sha256), out)
    log.info(f"Done. You may delete {out / 'archives'}.")
    say_next("pretrain", "--config", name, "--data.root", out)
