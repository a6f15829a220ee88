"""Results as tables for a terminal."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vtssl.console import printable, printable_lines
from vtssl.evaluation.base import evaluation
from vtssl.reporting import estimates
from vtssl.reporting.answer import Answer
from vtssl.reporting.breakdowns import commonest_mistakes, weakest_values
from vtssl.reporting.figures import (
    class_precisions,
    classes_note,
    counts,
    figures,
    lean_note,
    leans,
    signed_interval,
    start_leans,
)
from vtssl.reporting.summary import Mean
from vtssl.storage.runs import Result


def print_results(results: Mapping[str, Result], answer: Answer | None = None) -> None:
    console = _console()
    if answer:
        # Lines are left for the terminal to wrap, so that a command in them can be copied.
        console.print(answer.sentence, style="bold", soft_wrap=True)
        for note in answer.notes:
            console.print(note, soft_wrap=True)
    for name, result in results.items():
        if name == "lean":
            console.print(_leans(result), lean_note(result), sep="")
        elif figures(name, result):
            rest = f" The report and {name}.json have the other figures." if evaluation(name).folded else ""
            console.print(_figures(name, result), counts(name, result) + rest, sep="")
        for line in filter(None, [weakest_values(result), commonest_mistakes(result)]):
            console.print(line)
    if linear := results.get("linear"):
        console.print("\nAverage precision of the linear probe, by class")
        console.print(
            Columns(
                [Text(printable(f"{ap:.2f} {name}")) for name, ap in class_precisions(linear).items()], padding=(0, 2)
            )
        )
        if note := classes_note(linear):
            console.print(note)


def _figures(name: str, result: Result) -> Table:
    kind = evaluation(name)
    shown = [
        figure for figure in figures(name, result) if figure.key not in kind.folded or figure.key in kind.headlines
    ]
    start = ["Start", "Change, 95% interval"] if any(figure.start is not None for figure in shown) else []
    table = _table(kind.title, "Model", "95% interval", *start, kind.baseline)
    for figure in sorted(shown, key=lambda figure: figure.key in kind.folded):
        interval = "" if figure.low is None else f"{figure.low:.3f} to {figure.high:.3f}"
        change = [_number(figure.start), figure.change] if start else []
        table.add_row(figure.title, _number(figure.value), interval, *change, _number(figure.baseline))
    return table


def print_comparison(rows: Sequence[Mapping[str, Any]]) -> None:
    console, names = _console(), [cell["run"] for cell in rows[0]["runs"]]
    for (name, data), own in groupby(rows, lambda row: (row["evaluation"], row["data"])):
        table = _table(evaluation(name).title, *names)
        for row in own:
            table.add_row(row["title"], *map(_compared, row["runs"]))
        console.print(table, f"On {'the test set, ' if rows[0].get('split') == 'test' else ''}{data}.", sep="")
    cells = [cell for row in rows for cell in row["runs"][1:]]
    if same := dict.fromkeys(cell["run"] for cell in cells if cell.get("same_weights")):
        console.print(f"\n{names[0]} has the same weights as {' and '.join(same)}.")
    if len(same) < len(names) - 1:
        console.print(
            f"\nIn brackets is the difference from {names[0]}, as a paired 95% interval, with * if it excludes 0. "
            "It does not cover training with another seed."
        )


def _compared(cell: Mapping[str, Any]) -> str:
    if cell.get("low") is None or (cell.get("same_weights") and cell["low"] == cell["high"] == 0):
        return _number(cell["value"])
    clear = " " if cell["low"] <= 0 <= cell["high"] else "*"
    return f"{_number(cell['value'])} ({signed_interval(cell['low'], cell['high'])}){clear}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.4f}"


def print_information(result: Result) -> None:
    table = _table("What the features keep", "Estimate", "95% interval")
    table.add_column("Meaning")
    for reading in estimates.format_estimates(result):
        table.add_row(reading.title, reading.value, reading.interval, reading.meaning)
    _console().print(table, estimates.counts(result), sep="")


def print_analogies(sections: Mapping[str, tuple[int, int, int]]) -> None:
    table = _table("Analogies", "Questions", "With known words", "Of those, right")
    totals = tuple(map(sum, zip(*sections.values(), strict=True)))
    for name, (asked, known, right) in [*sections.items(), ("All", totals)]:
        table.add_row(name, f"{asked:,}", f"{known:,}", f"{right / known:.1%}" if known else "")
    _console().print(table)


def print_side_by_side(runs: Mapping[str, Mapping[str, Result]]) -> None:
    """Prints the results of several runs, with a column for each run."""
    first = next(iter(runs.values()))
    table = _table(f"{first['linear']['images']} validation images", *map(str.capitalize, runs))
    for name, result in first.items():
        table.add_row(evaluation(name).title, style="bold")
        for figure in figures(name, result):
            table.add_row(f"  {figure.title}", *(f"{results[name][figure.key]:.4f}" for results in runs.values()))
    _console().print(table)


def print_means(title: str, means: Iterable[Mean], in_steps: bool) -> None:
    table = _table(title, "Epochs", "Seeds", "Mean, with its 95% interval")
    for mean in means:
        table.add_row(mean.label, "" if in_steps else str(mean.epochs), str(len(mean.values)), str(mean))
    _console().print(table)


def _leans(result: Result) -> Table:
    has_start = bool(start_leans(result))
    table = _table("Word", "Bias", *["Start"] * has_start)
    for word, lean in leans(result).items():
        both = [lean, result.get(f"start_lean/{word}")][: 1 + has_start]
        table.add_row(word, *("unknown" if value is None else f"{value:+.3f}" for value in both))
    return table


def _table(title: str, *columns: str) -> Table:
    right = (Column(name, justify="right", overflow="fold") for name in columns)
    return Table(title, *right, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


class _PlainConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable_lines(text), **options)


def _console() -> Console:
    """A console that reads no markup and passes on no control code, so that users' names and labels stay text."""
    return _PlainConsole(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)
