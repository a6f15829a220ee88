from argparse import ArgumentParser
from pathlib import Path


def run(parser: ArgumentParser, argv: list[str]) -> None:
    sources = parser.add_subparsers(dest="source", required=True)
    coco = sources.add_parser("coco", help="images, captions and labels: 20 GB, and as much again unpacked")
    coco.add_argument("--out", type=Path, default="data/coco", metavar="DIR", help="default: %(default)s")
    coco.add_argument("--year", type=int, choices=(2014, 2017), default=2017, help="default: %(default)s")
    coco.add_argument("--mirror", metavar="URL", help="a server with the official one's zips/ and annotations/")
    arguments = parser.parse_args(argv)
    from vtssl.workflows.prepare import prepare_coco

    prepare_coco(arguments.out.expanduser(), arguments.year, arguments.mirror)
