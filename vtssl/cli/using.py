"""The commands that use a model."""

import json
import textwrap
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vtssl.cli import settings
from vtssl.console import printable
from vtssl.errors import InputError
from vtssl.registry import EXPORTS
from vtssl.settings.config import SCHEMA, names_data

_READING = "year images format encoding label_separator caption_template"
_READING += " image_column caption_column group_column label_column"
_LONGEST_FIELDS = 100
_SOURCES = "a folder with its subfolders, an image, a manifest such as a CSV or Parquet file, or shards"


def run_search(parser: ArgumentParser, argv: list[str]) -> None:
    parser.usage = "vtssl search RUN --images SOURCE "
    parser.usage += "[--where COLUMN=VALUE] [--top N] [--json] [--html FILE] (TEXT | --like FILE)"
    parser.epilog = "Embeddings are cached, so a later search encodes only the images that are new or changed."
    _add_model(parser)
    # Not nargs="?", which argparse would take as absent as soon as a flag follows RUN.
    parser.add_argument("text", metavar="TEXT", help="what to look for, in quotes").required = False
    _add_images(parser)
    parser.add_argument("--like", type=Path, metavar="FILE", help="look for images like this one, in place of TEXT")
    parser.add_argument(
        "--where",
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="only rows of the manifest with this value; repeat it for further columns, or for other values of one",
    )
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many to list (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print a JSON list of image, score and fields, best first")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with thumbnails")
    arguments, given = settings.parse(parser, argv, _for_reading, takes=_for_reading)
    if (arguments.text is None) == (arguments.like is None):
        raise InputError('Search for either a text, such as "a red bus", or an image, with --like FILE.')
    if arguments.like is None and not arguments.text.strip():
        raise InputError("The text to search for is empty.")
    if arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, but must be at least 1.")
    config = SCHEMA.build(given)
    like, page = (path and path.expanduser() for path in (arguments.like, arguments.html))
    from vtssl.inference.filters import parse_where
    from vtssl.workflows.galleries import search

    query = arguments.text, like, parse_where(arguments.where)
    found = search(arguments.run, arguments.images, config.data, *query, arguments.top, page, config.device)
    if arguments.json or found:
        print(json.dumps(found, indent=2) if arguments.json else "\n".join(map(_hit, found)))


def _hit(result: dict[str, Any]) -> str:
    cells = (cell if isinstance(cell, str) else "; ".join(cell) for cell in result.get("fields", {}).values())
    about = textwrap.shorten(" | ".join(cells), _LONGEST_FIELDS, placeholder=" …")
    return printable(f"{result['score']:6.3f}  {result['image']}  {about}".removesuffix("  "))


def _add_images(parser: ArgumentParser) -> None:
    parser.add_argument("--images", required=True, metavar="SOURCE", help=_SOURCES)


def _for_reading(key: str) -> bool:
    """Whether a setting says how to read the source that --images names, or where to encode it."""
    return key == "device" or key in [f"data.{name}" for name in _READING.split()]


def run_classify(parser: ArgumentParser, argv: list[str]) -> None:
    parser.epilog = (
        "Without --classes it uses the run's own classifier, or else the probe that `vtssl linear-eval` stored."
    )
    _add_model(parser)
    _add_images(parser)
    parser.add_argument("--classes", metavar="A,B", help="choose among these names, with no training")
    parser.add_argument("--allow-none", action="store_true", help="give no label to an image that is of no class")
    parser.add_argument("--multi-label", action="store_true", help="list every class that fits")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with the score of every class")
    arguments, given = settings.parse(parser, argv, _for_classify, takes=_for_classify)
    config = SCHEMA.build(given)
    prompt = config.probe.prompt if "probe.prompt" in given else None
    if prompt is not None and arguments.classes is None:
        raise InputError("probe.prompt has no effect without --classes.")
    if prompt is not None and "{}" not in prompt:
        raise InputError("probe.prompt needs {} where the name of a class goes.")
    from vtssl.workflows.galleries import classify

    answers = {"allow_none": arguments.allow_none, "multi_label": arguments.multi_label}
    results = classify(
        arguments.run, arguments.images, config.data, arguments.classes, prompt, config.device, **answers
    )
    # Printed at the end, so that results do not break up the progress bar and an error leaves no half of a list.
    if arguments.json:
        print("[\n" + ",\n".join(f"  {json.dumps(result)}" for result in results) + "\n]")
    else:
        print("\n".join(map(_line, results)))


def _for_classify(key: str) -> bool:
    return _for_reading(key) or key == "probe.prompt"


def _line(result: dict[str, Any]) -> str:
    given = filter(None, result.get("labels", [result["label"]]))
    labels = [f"{label} ({result['scores'][label]:.2f})" for label in given]
    return printable(f"{result['image']}  {', '.join(labels) or 'no class fits'}")


def run_caption(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="a run with a caption decoder, such as one of coco-captioning")
    _add_images(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list of image and caption")
    arguments, given = settings.parse(parser, argv, _for_reading, takes=_for_reading)
    config = SCHEMA.build(given)
    from vtssl.workflows.galleries import caption

    results = caption(arguments.run, arguments.images, config.data, config.device)
    lines = (printable(f"{result['image']}  {result['caption']}") for result in results)
    print(json.dumps(results, indent=2) if arguments.json else "\n".join(lines))


def run_embed(parser: ArgumentParser, argv: list[str]) -> None:
    _add_model(parser)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--images", metavar="SOURCE", help=_SOURCES)
    inputs.add_argument("--texts", type=Path, metavar="FILE", help="a file with one text on each line")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the .npz or .parquet file to write")
    parser.add_argument(
        "--projected",
        action="store_true",
        help="embeddings in the space that images and texts share; use these to compare the two",
    )
    arguments, given = settings.parse(parser, argv, _for_reading, takes=_for_reading)
    config, out = SCHEMA.build(given), arguments.out.expanduser()
    from vtssl.workflows.embed import embed_images, embed_texts

    if arguments.images is not None:
        embed_images(arguments.run, arguments.images, config.data, out, arguments.projected, config.device)
    else:
        embed_texts(
            arguments.run, arguments.texts.expanduser(), config.data.encoding, out, arguments.projected, config.device
        )


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run's folder, an ONNX export, or a CLIP, SigLIP or open_clip model: its folder, or a hub name such as "
        "google/siglip-base-patch16-224 or hf-hub:ORG/NAME",
    )


def run_export(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a published model")
    about = "; ".join(f"{name}: {entry.holds}" for name, entry in EXPORTS.items())
    parser.add_argument("--format", choices=tuple(EXPORTS), required=True, help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--int8", action="store_true", help="for onnx: a quarter of the size, and faster on a CPU")
    parser.add_argument("--dimensions", type=int, metavar="N", help="for onnx: shorter embeddings, for a smaller index")
    parser.epilog = "--int8 and --dimensions are fitted and scored on the run's data, unless the settings name other."
    arguments, given = settings.parse(parser, argv, lambda key: key in ("data.train", "data.val"), takes=names_data)
    is_smaller = arguments.int8 or arguments.dimensions is not None
    if is_smaller and arguments.format != "onnx":
        raise InputError("--int8 and --dimensions need --format onnx.")
    if given and not is_smaller:
        raise InputError(f"{next(iter(given))} has no effect without --int8 or --dimensions.")
    from vtssl.export.card import Smaller
    from vtssl.workflows.export import export

    export(arguments.run, arguments.format, arguments.out, Smaller(arguments.int8, arguments.dimensions), given)
