"""The model card of an export. Its code holds nothing that a user typed."""

import ast
import re
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2
from transformers import PreTrainedTokenizerFast

from vtssl.console import printable
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.export.original import lost_bias
from vtssl.export.proof import Proof
from vtssl.network.model import Model
from vtssl.network.towers.timm_model import TimmTower
from vtssl.settings.config import Config

_PROJECTIONS = {
    "identity": "features",
    "linear": 'features @ maps["head.weight"].T',
    "mlp": '(features @ maps["hidden.weight"].T + maps["hidden.bias"]).relu() @ maps["head.weight"].T',
}


class Training(NamedTuple):
    """What the exported weights are."""

    step: int
    """0 for the weights that the run started from, whatever it did afterwards."""
    share: float
    """How far they lie on the way from the start to that step."""
    fitted: str | None
    """What was fitted to the data with no steps, if the rest is the start."""
    weights: str
    trained_on: TrainedOn
    revisions: dict[str, str]
    recalls: dict[str, float]
    """Those of a student and of its teacher, as its run found them."""
    proof: Proof | None = None

    @property
    def behind_teacher(self) -> float | None:
        """In points of mean recall, unless the proof has the teacher too."""
        is_shown = self.proof and len(self.proof.rows) > 2
        return 100 * (self.recalls["teacher"] - self.recalls["student"]) if self.recalls and not is_shown else None


class Smaller(NamedTuple):
    int8: bool = False
    dimensions: int | None = None

    @property
    def is_asked_for(self) -> bool:
        return self.int8 or self.dimensions is not None


def write_card(
    model: Model, config: Config | None, training: Training, kind: str, folder: Path, smaller: Smaller
) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vtssl.export"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["name"] = _name
    card = environment.get_template(f"{kind}.md.jinja").render(
        config=config,
        training=training,
        smaller=smaller,
        is_published=model.is_published,
        open_image=_open_image(),
        image=model.image_tower,
        text=model.text_tower,
        width=model.width,
        task=model.task,
        classifier=model.fitted_classifier,
        decoder=model.caption_decoder,
        origin=model.origin,
        has_bias=model.logit_bias is not None,
        lost_bias=lost_bias(model),
        is_timm=isinstance(model.image_tower, TimmTower),
        loader=_loader(model),
        tokenizer=_tokenizer(model),
        projection=_PROJECTIONS[model.head_settings.kind],
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def _open_image() -> str:
    """The function of that name in an ONNX folder's encode.py, as text. Importing it would need ONNX Runtime."""
    source = files("vtssl.inference").joinpath("standalone.py").read_text(encoding="utf-8")
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "open_image")
    return f"{ast.get_source_segment(source, function)}\n"


def _loader(model: Model) -> str:
    """The class that loads the text tower. AutoModel would give a T5 encoder a decoder, and ask for its input."""
    name = type(model.text_tower.backbone).__name__ if model.text_tower else ""
    return name if name.endswith("T5EncoderModel") else "AutoModel"


def _tokenizer(model: Model) -> str:
    """The class that loads the tokenizer. For some architectures, AutoTokenizer would drop its lower case."""
    inner = model.text_tower and model.text_tower.tokenizer.inner
    return "PreTrainedTokenizerFast" if type(inner) is PreTrainedTokenizerFast else "AutoTokenizer"


def _name(name: str) -> str:
    """A name as Markdown code. A card gets published, so a folder is named without the path to it."""
    return "`" + printable(re.sub(r"[`\s]", " ", Path(name).name if Path(name).is_absolute() else name)) + "`"
