"""Results as tables for a terminal."""

from collections.abc import Iterable, Mapping

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from vtssl.evaluation.base import evaluation
from vtssl.reporting import estimates
from vtssl.reporting.figures import class_precisions, classes_note, counts, figures, lean_note, leans
from vtssl.reporting.summary import Mean
from vtssl.runs import Result


def print_results(results: Mapping[str, Result]) -> None:
    console = _console()
    if linear := results.get("linear"):
        console.print("Average precision of the linear probe, by class")
        console.print(
            Columns([Text(f"{ap:.2f} {name}") for name, ap in class_precisions(linear).items()], padding=(0, 2))
        )
        if note := classes_note(linear):
            console.print(note)
    for name, result in results.items():
        if name == "lean":
            console.print(_leans(result), lean_note(result), sep="")
            continue
        table = _table(evaluation(name).title, "Model", "95% interval", evaluation(name).baseline)
        for figure in figures(name, result):
            interval = "" if figure.low is None else f"{figure.low:.3f} to {figure.high:.3f}"
            baseline = "" if figure.baseline is None else f"{figure.baseline:.4f}"
            table.add_row(figure.title, f"{figure.value:.4f}", interval, baseline)
        console.print(table, counts(name, result), sep="")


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
    Console().print(table)


def print_means(title: str, means: Iterable[Mean], in_steps: bool) -> None:
    table = _table(title, "Epochs", "Seeds", "Mean, with its 95% interval")
    for mean in means:
        table.add_row(mean.label, "" if in_steps else str(mean.epochs), str(len(mean.values)), str(mean))
    _console().print(table)


def _leans(result: Result) -> Table:
    table = _table("Word", "Bias")
    for word, lean in leans(result).items():
        table.add_row(word, "unknown" if lean is None else f"{lean:+.3f}")
    return table


def _table(title: str, *columns: str) -> Table:
    return Table(title, *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD)


def _console() -> Console:
    """A console that reads no markup, so that users' names and labels stay text."""
    return Console(markup=False, highlight=False, emoji=False)
