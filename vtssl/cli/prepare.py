from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vtssl.cli import settings
from vtssl.console import say_next
from vtssl.settings.config import SCHEMA, names_data
from vtssl.settings.schema import DEFAULT_PRESET


def run(parser: ArgumentParser, argv: list[str]) -> None:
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
    from vtssl.workflows.pack import pack_shards

    pack_shards(config.data, arguments.out, arguments.shard_size, config.task.needs, arguments.short_side)


_SOURCES: dict[str, tuple[Callable[[ArgumentParser, list[str]], None], str]] = {
    "coco": (partial(_download, "coco"), "download COCO's images, captions and labels: 20 GB, and as much unpacked"),
    "omniglot": (partial(_download, "omniglot"), "download Omniglot's drawings: 16 MB"),
    "cifar10": (partial(_download, "cifar10"), "download CIFAR-10's binary files: 170 MB"),
    "scenes": (_scenes, "draw the demo's scenes, whose parts are known, for the sweep of that name"),
    "shards": (_shards, "pack any source into webdataset tars, with its image bytes, captions and labels"),
}
