"""A sweep's rows as means over the seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scipy import stats

from vtssl.settings.sweeps import label

SweepRow = Mapping[str, Any]


class Mean(NamedTuple):
    variant: str
    point: Mapping[str, Any]
    epochs: int
    values: list[float]
    own_interval: Sequence[float] = ()
    """That of the first seed's own evaluation."""

    @property
    def label(self) -> str:
        return label(self.variant, self.point) or "all"

    @property
    def value(self) -> float:
        return statistics.fmean(self.values)

    @property
    def margin(self) -> float | None:
        """Half of the 95% interval: Student's over several seeds, and that of its evaluation for a single one."""
        if (seeds := len(self.values)) > 1:
            return float(stats.t.ppf(0.975, seeds - 1) * stats.sem(self.values))
        return (self.own_interval[1] - self.own_interval[0]) / 2 if self.own_interval else None

    def __str__(self) -> str:
        return f"{self.value:.4f}" + ("" if self.margin is None else f" ± {self.margin:.4f}")


class Summary(NamedTuple):
    title: str
    figure: str
    means: list[Mean]

    def final(self) -> list[Mean]:
        """The last point of each curve."""
        return list({mean.label: mean for mean in sorted(self.means, key=lambda mean: mean.epochs)}.values())


def summarise(rows: Sequence[SweepRow]) -> list[Summary]:
    """A summary for each panel and metric that has a result. Metrics that differ only after a slash share one."""
    groups: dict[tuple[str, str], dict[tuple[str, int], Mean]] = {}
    for row in rows:
        for name, value in (row["figures"] or {}).items():
            figure, _, member = name.partition("/")
            means = groups.setdefault((row["panel"], figure), {})
            new = Mean(", ".join(filter(None, [row["variant"], member])), row["point"], row["epochs"], [])
            new = new._replace(own_interval=row.get("intervals", {}).get(name, ()))
            means.setdefault((new.label, new.epochs), new).values.append(value)
    return [
        Summary(f"{panel}: {figure}" if panel else figure, figure, list(means.values()))
        for (panel, figure), means in groups.items()
    ]


def unchecked_note(rows: Sequence[SweepRow]) -> str | None:
    """Figures from before format 3 do not say which images they are of."""
    if not (folders := {row["folder"] for row in rows if row["figures"] and not row.get("has_sources")}):
        return None
    return (
        f"An earlier vtssl measured {len(folders)} of these runs. Whether their images have changed since then cannot "
        "be known, and images that they had trained on were not left out. To score a run's last epoch again, delete "
        "its measured*.json and repeat the sweep."
    )


def failures(rows: Sequence[SweepRow]) -> dict[str, str]:
    return {row["folder"]: row["failure"] for row in rows if row["failure"]}
