from argparse import ArgumentParser
from pathlib import Path


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    about = "timm: the image tower; transformers: the text tower; onnx: all that the run has"
    parser.add_argument("--format", choices=("timm", "transformers", "onnx"), required=True, help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    arguments = parser.parse_args(argv)
    from vtssl.workflows.export import export

    export(arguments.run, arguments.format, arguments.out)
