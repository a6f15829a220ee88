import json
from argparse import ArgumentParser
from typing import Any

from vtssl.cli import settings
from vtssl.cli.embed import add_model
from vtssl.cli.search import add_images, for_reading
from vtssl.console import printable
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.epilog = "Without --classes it uses the fine-tuned layer, or else the probe that `vtssl linear-eval` stored."
    add_model(parser)
    add_images(parser)
    parser.add_argument("--classes", metavar="A,B", help="choose among these names, with no training")
    parser.add_argument("--json", action="store_true", help="print a JSON list, with the score of every class")
    arguments, given = settings.parse(parser, argv, _offered)
    settings.refuse_others(given, _offered, "classify")
    config = SCHEMA.build(given)
    prompt = config.probe.prompt if "probe.prompt" in given else None
    if prompt is not None and arguments.classes is None:
        raise InputError("probe.prompt has no effect without --classes.")
    if prompt is not None and "{}" not in prompt:
        raise InputError("probe.prompt needs {} where the name of a class goes.")
    from vtssl.workflows.galleries import classify

    results = classify(arguments.run, arguments.images, config.data, arguments.classes, prompt, config.device)
    # Printed at the end, so that results do not break up the progress bar and an error leaves no half of a list.
    if arguments.json:
        print("[\n" + ",\n".join(f"  {json.dumps(result)}" for result in results) + "\n]")
    else:
        print("\n".join(map(_line, results)))


def _offered(key: str) -> bool:
    return for_reading(key) or key == "probe.prompt"


def _line(result: dict[str, Any]) -> str:
    labels = [f"{label} ({result['scores'][label]:.2f})" for label in result.get("labels", [result["label"]])]
    return printable(f"{result['image']}  {', '.join(labels) or 'no label above 0.5'}")
