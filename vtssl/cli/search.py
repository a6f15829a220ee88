import json
from argparse import ArgumentParser
from pathlib import Path

from vtssl.cli import settings
from vtssl.cli.embed import add_model
from vtssl.console import printable
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA

_READING = "year images format encoding image_column caption_column label_column label_separator"


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.usage = "vtssl search RUN --images SOURCE [--top N] [--json] [--html FILE] (TEXT | --like FILE)"
    parser.epilog = "Embeddings are cached, so a later search encodes only the images that are new or changed."
    add_model(parser)
    # Not nargs="?", which argparse would take as absent as soon as a flag follows RUN.
    parser.add_argument("text", metavar="TEXT", help="what to look for, in quotes").required = False
    add_images(parser)
    parser.add_argument("--like", type=Path, metavar="FILE", help="look for images like this one, in place of TEXT")
    parser.add_argument("--top", type=int, default=10, metavar="N", help="how many to list (default: %(default)s)")
    parser.add_argument("--json", action="store_true", help="print a JSON list of image and score, best first")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with thumbnails")
    arguments, given = settings.parse(parser, argv, for_reading)
    settings.refuse_others(given, for_reading, "search")
    if (arguments.text is None) == (arguments.like is None):
        raise InputError('Search for either a text, such as "a red bus", or an image, with --like FILE.')
    if arguments.like is None and not arguments.text.strip():
        raise InputError("The text to search for is empty.")
    if arguments.top < 1:
        raise InputError(f"--top is {arguments.top}, but must be at least 1.")
    config = SCHEMA.build(given)
    like, page = (path and path.expanduser() for path in (arguments.like, arguments.html))
    from vtssl.workflows.galleries import search

    found = search(
        arguments.run, arguments.images, config.data, arguments.text, like, arguments.top, page, config.device
    )
    lines = (printable(f"{result['score']:6.3f}  {result['image']}") for result in found)
    print(json.dumps(found, indent=2) if arguments.json else "\n".join(lines))


def add_images(parser: ArgumentParser) -> None:
    about = "a folder with its subfolders, an image, a manifest such as a CSV or Parquet file, or shards"
    parser.add_argument("--images", required=True, metavar="SOURCE", help=about)


def for_reading(key: str) -> bool:
    """Whether a setting says how to read the source that --images names, or where to encode it."""
    return key == "device" or key in [f"data.{name}" for name in _READING.split()]
