import json
from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.cli.search import add_images, for_reading
from vtssl.console import printable
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="a run with a caption decoder, such as one of coco-captioning")
    add_images(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list of image and caption")
    arguments, given = settings.parse(parser, argv, for_reading)
    settings.refuse_others(given, for_reading, "caption")
    config = SCHEMA.build(given)
    from vtssl.workflows.galleries import caption

    results = caption(arguments.run, arguments.images, config.data, config.device)
    lines = (printable(f"{result['image']}  {result['caption']}") for result in results)
    print(json.dumps(results, indent=2) if arguments.json else "\n".join(lines))
