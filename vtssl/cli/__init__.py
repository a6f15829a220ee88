"""The `vtssl` command. A command's module imports torch only once its arguments are known to be right."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import NoReturn

from vtssl.cli.allocator import restart_keeping_freed_memory
from vtssl.cli.failures import exit_code_of
from vtssl.console import printable, printing_messages

COMMANDS = {
    "demo": "generate a small data set, pretrain on it and evaluate; needs no network",
    "prepare": "download or generate a data set, or pack one into shards",
    "check-data": "read every row and image of a data set, and list its problems",
    "pretrain": "train the towers, or resume a run",
    "linear-eval": "fit a linear probe on a run's features",
    "evaluate": "run every evaluation that the data allows, and write the run's report",
    "compare": "set the results of runs side by side, with intervals for their differences",
    "information": "estimate the mutual information between a run's features, captions and labels",
    "sweep": "train and evaluate a grid of settings over several seeds",
    "report": "write the report.html of a run or a sweep again, from its stored results",
    "search": "find the images that best match a text, or that are most like an image",
    "classify": "label images by class names alone, by a fine-tuned model or by a run's linear probe",
    "caption": "write a caption for each image, with a run's caption decoder",
    "embed": "write the features of images or texts to an .npz file",
    "word2vec": "train word vectors on text, and score them on analogies",
    "export": "save a model or a tower for use without vtssl",
}


_RUN_TOWERS = {"demo", "pretrain", "linear-eval", "evaluate", "information", "sweep"}
_RUN_TOWERS |= {"embed", "search", "classify", "caption"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def program(*words: str) -> int:
    """The entry point of a process. `words` come before the command line's arguments."""
    argv = [*words, *sys.argv[1:]]
    if argv and argv[0] in _RUN_TOWERS:
        restart_keeping_freed_memory(argv)
    code = main(argv)
    if not code and (
        launch := sys.modules.get("vtssl.runtime.launch")
    ):  # A command that never joined need not import torch.
        launch.leave_launch()
    return code


def main(argv: Sequence[str]) -> int:
    argv = list(argv)
    parser = _Parser(
        "vtssl",
        description="Visual-textual self-supervised pretraining.",
        epilog="commands:\n" + "\n".join(f"  {name:13}{does}" for name, does in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("vtssl"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    own = _Parser(f"vtssl {command}", description=f"{COMMANDS[command]}.", allow_abbrev=False)
    with printing_messages():
        return exit_code_of(lambda: import_module(f"vtssl.cli.{command.replace('-', '_')}").run(own, argv[1:]) or 0)
