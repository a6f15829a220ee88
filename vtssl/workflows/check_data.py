"""`vtssl check-data`."""

from typing import Any

from vtssl.config import Config
from vtssl.console import log
from vtssl.data.inspection import Inspection
from vtssl.data.sources import Splits, manifest_hint
from vtssl.data.threads import batched
from vtssl.errors import InputError
from vtssl.towers.text import build_tokenizer


def check_data(config: Config) -> dict[str, Any]:
    """Counts are as listed: they include what is missing or empty."""
    inspection = Inspection()
    for split, listing in Splits(config.data, labels=True).listings().items():
        inspection.add(split, listing)
        if not inspection.counts[split]["images"]:
            raise InputError(f"{listing.source} lists no image.{manifest_hint(listing.source)}")
        if config.has_text and not inspection.counts[split]["captions"]:
            log.warning(
                f"{listing.source} has no captions.{manifest_hint(listing.source) or ' Is data.caption_column needed?'}"
            )
    totals = {name: sum(counts[name] for counts in inspection.counts.values()) for name in ("images", "captions")}
    problems = [problem._asdict() for problem in inspection.problems]
    return totals | {"splits": inspection.counts} | _cut(inspection, config) | {"problems": problems}


def _cut(inspection: Inspection, config: Config) -> dict[str, int | None]:
    tokenizer = None
    try:
        if config.has_text:
            tokenizer = build_tokenizer(config.text, inspection.captions)
    except InputError as error:
        log.warning(f"Cut captions are not counted: {error}")
    if tokenizer is None:
        return {"cut_captions": None, "max_tokens": None}
    cut = sum(map(tokenizer.count_cut, batched(inspection.captions, 4096)))
    return {"cut_captions": cut, "max_tokens": tokenizer.max_length}
