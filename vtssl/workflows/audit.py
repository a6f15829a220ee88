"""`vtssl audit`: the pairs, labels and images of a source that are most likely to be wrong."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from vtssl.auditing.findings import Entry, Findings
from vtssl.auditing.labels import judge_labels
from vtssl.auditing.outliers import outliers
from vtssl.auditing.pairs import judge_pairs
from vtssl.auditing.spaces import Pairs
from vtssl.console import log
from vtssl.data.records import Records, Row
from vtssl.data.sources.listed_splits import ListedSplits
from vtssl.data.sources.listing import Listing
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError
from vtssl.formats.files import new_folder
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import Extracted
from vtssl.inference.gallery import Gallery
from vtssl.inference.index import image_embeddings, text_embeddings
from vtssl.registry import Needs
from vtssl.reporting.audit import write_audit
from vtssl.settings.sections import Data
from vtssl.storage.runs import Run

MAX_PAIRS = 1_000_000


def audit(name: str, data: Data, out: Path | None, device: str) -> tuple[Findings, Path]:
    """Audits all the splits of a source together. Returns what it found, and the folder of the page and the table."""
    source = str(data.train or data.root)
    with new_folder(out := out or _free_folder(source)) as folder:
        entries, records = _read(data, source)
        findings = _examine(name, entries, records, device)
        write_audit(folder, findings, out)
    return findings, out


def _free_folder(source: str) -> Path:
    """Never an earlier audit's, whose table may hold the user's marks."""
    stem = re.sub(r"[^\w-]+", "-", Path(source).stem)[:60].strip("-") or "data"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path("audits", name)).exists())


def _read(data: Data, source: str) -> tuple[list[Entry], Records]:
    splits = ListedSplits(data, Needs(images=True, texts=True), labels=True, datasets={})
    listings, rows, count = splits.listings(), list[tuple[str, Row]](), 0
    for split, listing in listings.items():
        for row in listing.checked_rows():
            rows.append((split, row))
            if (count := count + max(1, len(row.record.captions))) > MAX_PAIRS:
                raise InputError(f"{source} has more than {MAX_PAIRS:,} pairs, the most for one audit. Name a part.")
    records = splits.indexed("train", Listing(source, (row._replace(fields={}) for _, row in rows)))
    numbers = {records.image(number): number for number in range(len(records))}
    return [
        Entry(split, row, numbers[row.record.image], caption)
        for split, row in rows
        for caption in list(filter(None, map(str.strip, row.record.captions))) or [""]
    ], records


def _judge(name: str, records: Records, device: str) -> tuple[Embedder, str]:
    """The model, or else the one that its run started from. One that has learnt a wrong pair would vouch for it."""
    # Only now, since they import torch, and a mistake in the data should not wait for that.
    from vtssl.network.loading import load
    from vtssl.network.starting import starting_model
    from vtssl.runtime.devices import choose_device
    from vtssl.workflows.history import inherited, trained_on_of

    def seen(trained_on: TrainedOn) -> int:
        for note in trained_on.unknown:
            log.warning(f"{note} If it was these pairs, it will miss the wrong ones.")
        return int((trained_on.has(records) | trained_on.resembles(records, records.digests[:0])).sum())

    model, run = load(name), Run.at(name)
    if count := seen(trained_on_of(name, model)):
        problem = f"{name} has trained on {count:,} of these images, and would vouch for their captions"
        if not run.description.exists():
            raise InputError(f"{problem}. Name the model that it started from, or any other that has not seen them.")
        config = run.read_config()
        log.info(f"{problem}. What it started from judges them.")
        if config.init:
            return _judge(config.init, records, device)
        if seen(inherited(config, ())) or not all(tower.pretrained for tower in config.towers.values()):
            raise InputError(f"{name} did not start from pretrained towers that are new to these images. Name a CLIP.")
        model, name = starting_model(config, records.captions, records).eval(), f"the towers that {name} started from"
    return model.to(choose_device(device)).embedder(), name


def _examine(name: str, entries: list[Entry], records: Records, device: str) -> Findings:
    model, name = _judge(name, records, device)
    gallery = Gallery(records.source, [records.image(row) for row in range(len(records))])
    readable, images = _in_order(image_embeddings(model, gallery, None), len(records))
    if not readable.any():
        raise gallery.none_readable()
    numbers, records = readable.cumsum() - 1, records.select(readable)
    entries = [entry._replace(image=int(numbers[entry.image])) for entry in entries if readable[entry.image]]
    images, groups = images if readable.all() else images[readable], records.first_in_group()
    captioned = [entry for entry in entries if entry.caption]
    texts, encoded = {text: n for n, text in enumerate(dict.fromkeys(e.caption for e in captioned))}, None
    if captioned and "text" not in model.sides:
        log.warning(f"{name} has no text tower, so the captions are not judged.")
    elif captioned:
        encoded = _in_order(text_embeddings(model, list(texts)), len(texts))[1]
    del model  # Its weights may take more memory than all that follows.
    owners, classes = records.label_pairs()
    labels = csr_array((np.ones(len(owners), np.float32), (owners, classes)), (len(records), len(records.classes)))
    strays, doubts, verdicts = outliers(images, groups), judge_labels(images, labels, groups), None
    if encoded is not None:
        image_of, text_of = np.array([(entry.image, texts[entry.caption]) for entry in captioned]).T
        verdicts = judge_pairs(Pairs(images, encoded, image_of, text_of, groups))
    return Findings(name, records, entries, list(texts), verdicts, doubts, strays, int((~readable).sum()))


def _in_order(blocks: Iterable[Extracted], count: int) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the rows that came, and all rows. They are most of the memory, and half precision is enough."""
    came, z = np.zeros(count, dtype=bool), np.zeros((count, 0), np.float16)
    for rows, own in blocks:
        z = z if z.size else np.zeros((count, own.shape[1]), np.float16)
        came[rows], z[rows] = True, own
    return came, z
