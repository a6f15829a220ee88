"""The commands that fetch, pack and check data."""

import json
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from vtssl.cli import settings
from vtssl.console import log, printable, say_next
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA, names_data
from vtssl.settings.schema import DEFAULT_PRESET
from vtssl.settings.sections import Source

# More than this is nearly always one mistake, a wrong folder.
_MOST_MISSING_LISTED = 100
_MOST_CLASSES_LISTED, _MOST_PAIRS_LISTED = 30, 10
_NOT_FOR_AUDIT = ("data.val_share", "data.hold_out", "data.samples", "data.allow_overlap")


def run_check_data(parser: ArgumentParser, argv: list[str]) -> int:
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
    if found.get("groups", 0) < found.get("images", 0):
        lines.append(f"The images make {found['groups']:,} groups, none of which a held-out share divides.")
    if classes := found["classes"]:
        more = ", ..." if len(classes) > _MOST_CLASSES_LISTED else ""
        lines.append(f"{len(classes):,} classes: {', '.join(map(repr, classes[:_MOST_CLASSES_LISTED]))}{more}")
    if found["max_tokens"]:
        lines.append(f"{found['cut_captions']:,} {list(counts)[-1]} will be cut to {found['max_tokens']} tokens.")
    summary = ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in kinds.items())
    return [*lines, f"Problems: {summary or 'none'}."]


def run_audit(parser: ArgumentParser, argv: list[str]) -> None:
    parser.epilog = "Embeddings are cached, so a later audit encodes only what is new. Your files are never changed."
    about = "a CLIP, SigLIP or open_clip model, such as google/siglip-base-patch16-224, or a run"
    parser.add_argument("model", metavar="MODEL", help=about)
    about = "a new folder for audit.html and pairs.csv (default: one in audits/)"
    parser.add_argument("--out", type=Path, metavar="DIR", help=about)
    parser.add_argument("--json", action="store_true", help="print every pair as JSON, the worst first")
    settings.add_config_flag(parser, DEFAULT_PRESET)
    arguments, given = settings.parse(parser, argv, _for_audit)
    if not given.keys() & {"data.train", "data.root"}:
        raise InputError("Name the data to audit with --data.train.")
    config = SCHEMA.build(given).resolved()
    from vtssl.reporting.audit import PAGE, TABLE
    from vtssl.workflows.audit import audit

    findings, out = audit(arguments.model, config.data, arguments.out and arguments.out.expanduser(), config.device)
    if arguments.json:
        print("[", end="")
        for number, result in enumerate(findings.results()):
            print("," * bool(number) + f"\n  {json.dumps(result)}", end="")
        print("\n]")
    else:
        for entry, score, _ in findings.worst(_MOST_PAIRS_LISTED):
            about = entry.caption or ", ".join(entry.row.record.labels)
            print(printable(f"{score:.2f}  {entry.row.place}  {entry.row.record.image.name}  {about[:100]}"))
    for line in findings.summary():
        (log.info if arguments.json else print)(line)
    log.info(
        f"Open {out / PAGE}. To train without some pairs, mark them in {out / TABLE}, and pass it as data.leave_out."
    )


def _for_audit(key: str) -> bool:
    return key == "device" or (key.startswith("data.") and hasattr(Source, key[5:]) and key not in _NOT_FOR_AUDIT)


def run_prepare(parser: ArgumentParser, argv: list[str]) -> None:
    sources = parser.add_subparsers(dest="source", required=True)
    own = {
        name: sources.add_parser(name, help=does, description=does, allow_abbrev=False)
        for name, (_, does) in _SOURCES.items()
    }
    if not argv or argv[0] not in own:
        parser.parse_args(argv[:1])  # Prints the help or the mistake, and exits.
    _SOURCES[argv[0]][0](own[argv[0]], argv[1:])


def _download(name: str, parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--out", type=Path, default=f"data/{name}", metavar="DIR", help="default: %(default)s")
    if name == "coco":
        parser.add_argument("--year", type=int, choices=(2014, 2017), default=2017, help="default: %(default)s")
    parser.add_argument("--mirror", metavar="URL", help="a server with the official one's files, at the same paths")
    arguments = vars(parser.parse_args(argv))
    from vtssl.workflows.prepare import prepare

    prepare(name, arguments.pop("out").expanduser(), **arguments)


def _scenes(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--out", type=Path, default="data/scenes", metavar="DIR", help="default: %(default)s")
    out = parser.parse_args(argv).out
    from vtssl.data.scenes import draw_scenes

    # More validation images than the demo has, since the estimates of information are fitted on them.
    draw_scenes(out, train=4000, val=5000)
    say_next("sweep", "scenes", "--out", "sweeps/scenes", "--data.root", out)


def _shards(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--shard-size", type=int, default=5000, metavar="N", help="images (default: %(default)s)")
    about = "store larger images as JPEGs whose shorter side has this many pixels, such as 256. They then load faster"
    parser.add_argument("--short-side", type=int, metavar="N", help=about)
    settings.add_config_flag(parser, DEFAULT_PRESET)
    arguments, given = settings.parse(parser, argv, offered=names_data)
    config = SCHEMA.build(given).resolved()
    from vtssl.workflows.prepare import pack_shards

    pack_shards(config.data, arguments.out, arguments.shard_size, config.task.needs, arguments.short_side)


_SOURCES: dict[str, tuple[Callable[[ArgumentParser, list[str]], None], str]] = {
    "coco": (partial(_download, "coco"), "download COCO's images, captions and labels: 20 GB, and as much unpacked"),
    "omniglot": (partial(_download, "omniglot"), "download Omniglot's drawings: 16 MB"),
    "cifar10": (partial(_download, "cifar10"), "download CIFAR-10's binary files: 170 MB"),
    "scenes": (_scenes, "draw the demo's scenes, whose parts are known, for the sweep of that name"),
    "shards": (_shards, "pack any source into webdataset tars, with its image bytes, captions and labels"),
}
