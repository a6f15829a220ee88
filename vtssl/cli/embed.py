from argparse import ArgumentParser
from pathlib import Path

from vtssl.cli import settings
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
    add_model(parser)
    inputs = parser.add_mutually_exclusive_group(required=True)
    inputs.add_argument("--images", type=Path, metavar="PATH", help="an image, or a folder with its subfolders")
    inputs.add_argument("--texts", type=Path, metavar="FILE", help="a file with one text on each line")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz", help="the new file to write")
    parser.add_argument(
        "--projected",
        action="store_true",
        help="embeddings in the space that images and texts share; use these to compare the two",
    )
    arguments, given = settings.parse(parser, argv, _offered)
    settings.refuse_others(given, _offered, "embed")
    config, out = SCHEMA.build(given), arguments.out.expanduser()
    from vtssl.workflows.embed import embed_images, embed_texts

    if arguments.images:
        embed_images(arguments.run, arguments.images.expanduser(), out, arguments.projected, config.device)
    else:
        embed_texts(
            arguments.run, arguments.texts.expanduser(), config.data.encoding, out, arguments.projected, config.device
        )


def _offered(key: str) -> bool:
    return key in ("data.encoding", "device")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        help="a run's folder, or a CLIP, SigLIP or open_clip model: its folder, or a hub name such as "
        "google/siglip-base-patch16-224 or hf-hub:ORG/NAME",
    )
