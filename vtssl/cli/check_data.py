import json
from argparse import ArgumentParser
from collections import Counter
from typing import Any

from vtssl.cli import settings
from vtssl.console import log, printable, say_next
from vtssl.settings.config import SCHEMA, names_data
from vtssl.settings.schema import DEFAULT_PRESET

# More than this is nearly always one mistake, a wrong folder.
_MOST_MISSING_LISTED = 100
_MOST_CLASSES_LISTED = 30


def run(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Exits 1 if there are problems."
    parser.add_argument("--json", action="store_true", help="print the counts and every problem as JSON")
    settings.add_config_flag(parser, DEFAULT_PRESET)
    arguments, given = settings.parse(
        parser, argv, lambda key: names_data(key) or key in ("text.name", "text.max_length")
    )
    config = SCHEMA.build(given).resolved()
    from vtssl.workflows.check_data import check_data

    found = check_data(config)
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(map(printable, _lines(found))))
    if found["problems"]:
        log.info("Mend the problems that matter first. Training skips a few bad images.")
    say_next("pretrain", *(word for word in argv if word != "--json"))
    return 1 if found["problems"] else 0


def _lines(found: dict[str, Any]) -> list[str]:
    kinds = Counter(problem["kind"] for problem in found["problems"])
    missing = [problem for problem in found["problems"] if problem["kind"] == "missing_image"]
    summarised = len(missing) > _MOST_MISSING_LISTED
    others = [problem for problem in found["problems"] if problem["kind"] != "missing_image"]
    listed = (missing[:3] if summarised else missing) + others
    lines = [f"{', '.join(filter(None, [p['file'], p['row']]))}: {p['message']}" for p in listed]
    if summarised:
        lines.append(f"{len(missing):,} images are missing in all; --json lists each. Is data.images their folder?")
    for split, counts in found["splits"].items():
        lines.append(f"{split}: " + ", ".join(f"{count:,} {name}" for name, count in counts.items()))
    if classes := found["classes"]:
        more = ", ..." if len(classes) > _MOST_CLASSES_LISTED else ""
        lines.append(f"{len(classes):,} classes: {', '.join(map(repr, classes[:_MOST_CLASSES_LISTED]))}{more}")
    if found["max_tokens"]:
        lines.append(f"{found['cut_captions']:,} {list(counts)[-1]} will be cut to {found['max_tokens']} tokens.")
    summary = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in kinds.items())
    return [*lines, f"Problems: {summary or 'none'}."]
