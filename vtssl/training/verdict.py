"""What the terminal and the report say of the weights that a run kept."""

import shlex
from typing import Any

from vtssl.settings.config import Config

# Below these, the advice is to get more.
_FEW_TO_VALIDATE, _FEW_TO_TRAIN = 1000, 5000


def verdict(kept: dict[str, Any], config: Config | None = None) -> str:
    """A few sentences on what `Selection.choose` returned. With the run's `config`, its commands can be copied."""
    if kept.get("fitted") == "classifier":
        return _of_classifier(kept)
    what, form, sign = kept["metric"].replace("_", " "), *((".3f", -1) if kept["metric"] == "loss" else (".1%", 1))
    start, best, noise = (format(value, form) for value in (sign * kept["start"], sign * kept["best"], kept["noise"]))
    if "fitted" in kept:
        return (
            f"Kept the {kept['fitted']} that was fitted in closed form, which folds of the training set show to be "
            f"better than the start. The validation {what} went from {start} to {kept['score']:.1%}."
        )
    if kept.get("taken") == 0:
        return (
            f"A head in closed form did not clearly beat the starting weights, so they are kept. Their validation "
            f"{what} is {start}. More train.minutes would leave time to train."
        )
    if not kept["step"]:
        needed = f", and a gain of less than {noise} could be chance" if kept["best"] > kept["start"] else ""
        return (
            f"Training did not clearly beat the starting weights, so they are kept. Their validation {what} is "
            f"{start}. The best trained weights had {best}{needed}. {_advice(kept, config)}"
        )
    way = "of" if kept["share"] == 1 else f"{kept['share']:.0%} of the way from the start to"
    return f"Kept the weights {way} step {kept['step']}. The validation {what} went from {start} to {best}."


def beside_teacher(kept: dict[str, Any]) -> str:
    return f"The student's validation mean recall is {kept['student']:.1%}, and its teacher's is {kept['teacher']:.1%}."


def _of_classifier(kept: dict[str, Any]) -> str:
    words = f"The classifier is fitted to {kept['images']:,} images, and led by {kept['way']}."
    if folds := [f"{accuracy:.1%} by {kind}" for kind, accuracy in kept["folds"].items()][::-1]:
        words += (
            f" Its balanced accuracy in folds is {folds[0]}"
            + f", against {' and '.join(folds[1:])}" * (len(folds) > 1)
            + "."
        )
    return words + " Training the towers did not clearly beat it." * ("start" in kept)


def _advice(kept: dict[str, Any], config: Config | None) -> str:
    """What may make training beat its start, as far as the record shows."""
    if kept["metric"] != "mean_recall":
        return "A lower train.lr or more training data may help."
    if kept["start"] > 0.95:
        return "The start leaves almost nothing to gain here. A larger validation set is harder, and would show more."
    remedies, groups, images = [], kept.get("groups"), kept.get("train_images")
    if kept["best"] <= kept["start"]:
        remedies.append("a lower train.lr, since no trained weights were better than the start")
    elif groups is None or groups < _FEW_TO_VALIDATE:
        remedies.append(
            "more validation images (data.val_share or data.val), since four times as many halve that margin"
        )
    else:
        remedies.append("more train.epochs")
    if images is None or images < _FEW_TO_TRAIN:
        remedies.append(f"more training pairs than these {images:,} images give" if images else "more training pairs")
    audit = ["vtssl", "audit", "MODEL", "--data.train", "SOURCE"]
    if config and (config.data.train or config.data.root):
        audit[2:] = [str(config.out), *config.data.flags()]
    return f"What may help: {'; '.join(remedies)}; or mending wrong captions, which `{shlex.join(audit)}` finds."
