from argparse import ArgumentParser
from pathlib import Path

_FORMATS = {
    "sentence-transformers": "one model that encodes images and texts",
    "original": "the CLIP, SigLIP or open_clip model that the run began as, with its new weights",
    "captioner": "the image tower and the caption decoder",
    "onnx": "a graph for each tower",
    "timm": "the image tower",
    "transformers": "the text tower",
}


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a published model")
    about = "; ".join(f"{name}: {holds}" for name, holds in _FORMATS.items())
    parser.add_argument("--format", choices=tuple(_FORMATS), required=True, help=about)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    arguments = parser.parse_args(argv)
    from vtssl.workflows.export import export

    export(arguments.run, arguments.format, arguments.out)
