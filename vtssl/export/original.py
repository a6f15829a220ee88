"""A run that began as a CLIP, SigLIP or open_clip model, in that model's own form."""

from functools import partial
from pathlib import Path

from vtssl.console import log
from vtssl.export.agreement import check_agrees
from vtssl.network.loading import load
from vtssl.network.model import Model
from vtssl.network.published import Parts
from vtssl.registry import ALIGNED, resolve


def save_as_original(model: Model, folder: Path) -> None:
    projections = {side: weights for side in model.towers() if (weights := model.projection(side).state_dict())}
    has_bias = model.logit_bias is not None and lost_bias(model) is None
    own_bias = model.logits(0) if has_bias else None
    parts = Parts(model.towers(), projections, -model.log_temperature.item(), own_bias, model.origin or {})
    if (bias := lost_bias(model)) is not None:
        log.warning(
            f"The run learned a bias of {bias:.4g}, for which its original has no place, so it is left out. "
            "That changes no cosine and no ranking. Add it to the logits to get the sigmoid's probabilities."
        )
    resolve(ALIGNED[parts.origin["library"]]).write(parts, folder)
    again = load(folder)
    check_agrees(
        model, "original", partial(again.encode_images, projected=True), partial(again.encode_texts, projected=True)
    )


def lost_bias(model: Model) -> float | None:
    """The bias that the sigmoid loss gave a model whose original form has none."""
    if not (model.origin and model.is_published) or model.logit_bias is None:
        return None
    config = model.origin["config"]
    if model.origin["library"] == "open_clip":
        has_place = config["model_cfg"].get("init_logit_bias") is not None
    else:
        has_place = config["model_type"] != "clip"
    return None if has_place else model.logit_bias.item()
