"""The figures of information.json, each with a plain sentence, for the terminal and the report."""

from collections.abc import Iterator
from typing import NamedTuple

from vtssl.reporting.figures import overlap_notes, split_name
from vtssl.storage.runs import Result

_BOUNDS = {"lower": "at least", "upper": "at most", "neither": "about"}
_NATS, _SHARE = "{:.2f} nats", "{:.0%}"


class FormattedEstimate(NamedTuple):
    key: str
    title: str
    unit: str
    value: str
    interval: str
    meaning: str


def format_estimates(result: Result) -> list[FormattedEstimate]:
    return list(_formatted(result))


def _formatted(result: Result) -> Iterator[FormattedEstimate]:
    signal = result["signal"]
    for key, title, meaning in (
        ("i_z_s", "I(Z;S)", f"How much the features say about the {signal}. The contrastive term raises it."),
        ("i_z_t", "I(Z;T)", "How much the features say about the labels: what the task can use."),
    ):
        if key in result:
            near = f" That nears or passes what this data can show, {_NATS.format(result[f'{key}_ceiling'])}."
            value = f"{_BOUNDS[result[f'{key}_bound']]} {_NATS.format(result[key])}"
            meaning += near if result[f"{key}_near_ceiling"] else ""
            yield FormattedEstimate(key, title, "nats", value, _interval(result, key, "{:.2f}"), meaning)
    for key, title, meaning in (
        (
            "unexplained_by_s",
            "H(Z|S)",
            f"that the {signal} cannot predict. The inverse-predictive term should lower it.",
        ),
        ("unexplained_by_t", "H(Z|T)", "that the labels cannot predict: what the task does not need."),
    ):
        if key in result:
            value, meaning = f"at most {_SHARE.format(result[key])}", f"The share of the features' variance {meaning}"
            yield FormattedEstimate(key, title, "share unexplained", value, _interval(result, key, _SHARE), meaning)
    meaning = "How many directions the features really use."
    if result["collapsed"]:
        meaning += " They have collapsed: nearly all images look alike to them."
    value = f"{result['effective_rank']:.1f} of {result['width']:,}"
    yield FormattedEstimate("effective_rank", "Effective rank", "directions", value, "", meaning)
    for key in result:
        if key.startswith("readable/") and f"{key}_low" in result:
            part = key.removeprefix("readable/")
            value, meaning = f"at least {_SHARE.format(result[key])}", f"How well the features predict the {part}."
            yield FormattedEstimate(key, part.capitalize(), "R²", value, _interval(result, key, _SHARE), meaning)


def counts(result: Result) -> str:
    left_out = f" {result['unreadable_images']} unreadable ones were left out." if result["unreadable_images"] else ""
    left_out += "".join(f" {note}" for note in overlap_notes(result))
    return (
        f"On {result['images']:,} {split_name(result)} pairs: each estimator is fitted on 60%, stopped early on 20% "
        f"and scored on 20%.{left_out} Compare only with figures from as many pairs of the same data."
    )


def _interval(result: Result, key: str, shown: str) -> str:
    return f"{shown.format(result[f'{key}_low'])} to {shown.format(result[f'{key}_high'])}"
