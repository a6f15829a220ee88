"""`vtssl check-data`: counts a source's rows, and lists its problems."""

from typing import Any

from vtssl.console import log
from vtssl.data.records import distinct_classes
from vtssl.data.sources.hints import hint_for
from vtssl.data.sources.inspection import Inspection, Problem
from vtssl.data.sources.listed_splits import lists_nothing
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.settings.config import Config, is_run
from vtssl.threads import batched


def check_data(config: Config) -> dict[str, Any]:
    """The counts and the problems of a source. The counts include the rows that are missing or empty."""
    inspection = Inspection()
    for split, listing in Splits(config.data, config.task.needs, labels=True).listings().items():
        (inspection.add if config.task.needs.images else inspection.add_texts)(split, listing)
        if not any(inspection.counts[split].values()):
            raise lists_nothing(listing.source, config.task.needs)
        if config.task.needs.texts and inspection.counts[split].get("captions") == 0 and not inspection.classes:
            log.warning(
                f"{listing.source} has no captions.{hint_for(listing.source) or ' Is data.caption_column needed?'}"
            )
    inspection.find_copies()
    totals = {name: sum(counts[name] for counts in inspection.counts.values()) for name in inspection.counts[split]}
    found: dict[str, Any] = totals | {"splits": inspection.counts, "classes": distinct_classes(inspection.classes)}
    found |= {"groups": inspection.count_groups(bool(config.data.group_column))} if config.task.needs.images else {}
    found |= _tokens(inspection, config)
    return found | {"problems": [problem._asdict() for problem in inspection.problems]}


def _tokens(inspection: Inspection, config: Config) -> dict[str, int | None]:
    """Counts the texts that would be cut, and notes a problem if the tower cannot read them."""
    # Only now, since they import torch, and a mistake in the data should not wait for that.
    from vtssl.network.loading import load
    from vtssl.network.towers.base import tower_type
    from vtssl.network.towers.tokenizer import Counts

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
    counts = Counts(*map(sum, zip(*map(tokenizer.count, batched(inspection.captions, 4096)), strict=True)))
    if problem := counts.problem():
        inspection.problems.append(
            Problem("unknown_tokens", str(config.data.train or config.data.root), "", "", problem)
        )
    return {"cut_captions": counts.cut, "max_tokens": tokenizer.max_length}
