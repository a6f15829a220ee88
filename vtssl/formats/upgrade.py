"""What earlier releases stored, as this release would have stored it.

All of it works on dictionaries in memory, since a run may be read-only and a checkpoint has checksums.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from vtssl.seeds import stable_hash

Stored = dict[str, Any]

# Each setting that format 1 lacked, with the value that means what vtssl did without it.
# A new setting needs a line here, and no line may change. The defaults themselves are then free to.
_ADDED: Stored = {
    "data.allow_overlap": False,
    "data.caption_template": None,
    "data.captions_per_image": 1,
    "data.group_column": None,
    "data.leave_out": None,
    "data.split_column": "split",
    "data.test": None,
    "data.unpaired": None,
    "decoder.input": "features",
    "decoder.lr_scale": 0.1,
    "decoder.name": None,
    "decoder.options": {},
    "device": "auto",
    "head.shared": True,
    "head.start": "random",
    "image.lora_rank": None,
    "image.patch_dropout": 0.0,
    "image.pooling": "model",
    "image.trainable_blocks": None,
    "init": None,
    "objective.distillation": 0.0,
    "teacher": None,
    "text.lora_rank": None,
    "text.trainable_blocks": None,
    "train.drop_wrong_pairs": False,
    "train.fit_to_data": False,
    "train.keep": "last",
    "train.minutes": None,
    "train.patience": None,
    "train.sharded": False,
    "train.sync_batch_norm": True,
}


def settings(stored: Stored) -> Stored:
    """Every setting, from those that a run or a sweep stored under their dotted keys."""
    current = _version_1()["defaults"] | _ADDED | stored
    current.pop("data.version", None)
    return current | ({"data.split_column": None} if _read_as_version_1(stored) else {})


def launch(stored: Stored, stored_settings: Stored) -> Stored:
    """The content of run.json. `stored_settings` are those of the config.yaml beside it."""
    preset = settings(stored.get("preset") or _version_1_preset(stored_settings.get("preset", "coco")))
    if may_differ := _read_as_version_1(stored_settings):
        preset["data.split_column"] = None
    return stored | {"preset": preset, "reading_may_differ": may_differ}


def model(stored: Stored) -> Stored:
    """The content of model.json."""
    return {"caption_decoder": None, "task": None, "origin": None, "logit_bias": False, "classifier": None} | stored


def progress(stored: Stored) -> Stored:
    """The plain values in a checkpoint's state.json."""
    current = {key: value for key, value in stored.items() if key != "stage"}
    if selection := stored.get("selection"):
        whole_shares = {name: [*selection[name], 1.0][:3] for name in selection.keys() & {"start", "best"}}
        current["selection"] = {"scored_on": "", "about_fit": {}} | selection | whole_shares
    return current


def result(stored: Stored, start: Stored) -> Stored:
    """A result with the figures of the starting weights, which format 1 kept only in the result `start` of those."""
    return {f"start_{key}": value for key, value in start.items() if start.get("rows") == stored.get("rows")} | stored


def sweep_presets(stored: Stored) -> dict[str, Stored]:
    """The values of the presets in sweep.json. Format 1 did not record which it used, so it gets all that it had."""
    presets = stored.get("presets", {name: _version_1_preset(name) for name in _version_1()["presets"]})
    return {name: settings(values) for name, values in presets.items()}


def sweep_identity(deciding: Stored, evaluating: Stored, length: object, sets_split_column: bool) -> str:
    """A hash of a cell's settings that every release agrees on: an added setting counts only once it is used."""
    # Unless the user set it, data.split_column is null only because `settings` made it so.
    unused = _ADDED | ({} if sets_split_column else {"data.split_column": deciding["data.split_column"]})
    first = _version_1()["defaults"]
    used = {key: value for key, value in (deciding | evaluating).items() if key in first or value != unused[key]}

    def printed(section: str) -> str:
        names = [key.partition(".")[2] for key in first | used if key.startswith(f"{section}.")]
        values = ", ".join(f"{name}={used[f'{section}.{name}']!r}" for name in names)
        return f"{section.title()}({values})"

    listed = json.dumps({key: value for key, value in used.items() if key in deciding}, sort_keys=True)
    return f"{stable_hash(listed, printed('probe'), printed('information'), length):x}"


def _read_as_version_1(stored: Stored) -> bool:
    """Format 1 read no split column, and had no such setting. Format 2 went on so where data.version was 1."""
    return "data.split_column" not in stored or stored.get("data.version") == 1


def _version_1_preset(name: str) -> Stored:
    return _version_1()["defaults"] | _version_1()["presets"].get(name, {})


@cache
def _version_1() -> Stored:
    return yaml.safe_load(Path(__file__).with_name("version-1-presets.yaml").read_bytes())
