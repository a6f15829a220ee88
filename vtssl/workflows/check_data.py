"""`vtssl check-data`: counts a source's rows, and lists its problems."""

from typing import Any

from vtssl.console import log
from vtssl.data.sources.inspection import Inspection
from vtssl.data.sources.splits import Splits, lists_nothing, manifest_hint
from vtssl.errors import InputError
from vtssl.model import load
from vtssl.settings.config import Config, is_run
from vtssl.threads import batched
from vtssl.towers.base import tower_type


def check_data(config: Config) -> dict[str, Any]:
    """The counts and the problems of a source. The counts include the rows that are missing or empty."""
    inspection = Inspection()
    for split, listing in Splits(config.data, config.task.needs, labels=True).listings().items():
        (inspection.add if config.task.needs.images else inspection.add_texts)(split, listing)
        if not any(inspection.counts[split].values()):
            raise lists_nothing(listing.source, config.task.needs)
        if config.task.needs.texts and inspection.counts[split].get("captions") == 0:
            log.warning(
                f"{listing.source} has no captions.{manifest_hint(listing.source) or ' Is data.caption_column needed?'}"
            )
    totals = {name: sum(counts[name] for counts in inspection.counts.values()) for name in inspection.counts[split]}
    problems = [problem._asdict() for problem in inspection.problems]
    return totals | {"splits": inspection.counts} | _cut(inspection, config) | {"problems": problems}


def _cut(inspection: Inspection, config: Config) -> dict[str, int | None]:
    tokenizer = None
    try:
        if "text" in config.towers and config.init:
            tokenizer = load(config.init).needed_text_tower().tokenizer
        elif "text" in config.towers and is_run(config.text.name):
            tokenizer = load(config.text.name).needed_text_tower().restarted(config).tokenizer
        elif "text" in config.towers:
            tokenizer = tower_type("text", config).build_tokenizer(config, inspection.captions)
    except InputError as error:
        log.warning(f"Cut captions are not counted: {error}")
    if tokenizer is None:
        return {"cut_captions": None, "max_tokens": None}
    cut = sum(map(tokenizer.count_cut, batched(inspection.captions, 4096)))
    return {"cut_captions": cut, "max_tokens": tokenizer.max_length}
