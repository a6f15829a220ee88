from argparse import ArgumentParser
from pathlib import Path

from vtssl.cli import settings
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--images", type=Path, metavar="PATH", help="a folder, with all below it, or one image")
    inputs.add_argument("--texts", type=Path, metavar="FILE", help="a text a line")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="gets ids, features and unreadable")
    parser.add_argument("--projected", action="store_true", help="G(Z) at unit length, to compare images with texts")
    arguments, given = settings.parse(parser, argv, offered=lambda key: key == "data.encoding")
    settings.refuse_others(given, lambda key: key == "data.encoding", "embed")
    encoding, out = SCHEMA.build(given).data.encoding, arguments.out.expanduser()
    from vtssl.workflows.embed import embed_images, embed_texts

    if arguments.images:
        embed_images(arguments.run, arguments.images.expanduser(), out, arguments.projected)
    else:
        embed_texts(arguments.run, arguments.texts.expanduser(), encoding, out, arguments.projected)
