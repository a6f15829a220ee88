"""The model card of an export. Its code holds nothing that a user typed."""

import re
from pathlib import Path

import jinja2

from vtssl.model import Model
from vtssl.settings.config import Config

_PROJECTIONS = {
    "identity": "features",
    "linear": 'features @ maps["head.weight"].T',
    "mlp": '(features @ maps["hidden.weight"].T + maps["hidden.bias"]).relu() @ maps["head.weight"].T',
}


def write_card(model: Model, config: Config | None, kind: str, folder: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["name"] = _name
    card = environment.get_template(f"{kind}.md.jinja").render(
        config=config,
        image=model.image_tower,
        text=model.text_tower,
        width=model.width,
        task=model.task,
        projection=_PROJECTIONS[model.head_settings.kind],
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _name(name: str) -> str:
    """A name as Markdown code. A card gets published, so a folder is named without the path to it."""
    return "`" + re.sub(r"[`\s]", " ", Path(name).name if Path(name).is_absolute() else name) + "`"
