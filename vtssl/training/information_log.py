"""information.jsonl: what Z keeps and discards, every so many epochs. Training goes as it would without it."""

from collections.abc import Sequence
from typing import Any

from vtssl.console import log
from vtssl.evaluation.information import InformationEstimator
from vtssl.formats.files import FORMAT_VERSION, not_ours, read_rows
from vtssl.storage.runs import Run
from vtssl.training.metrics_log import MetricsLog
from vtssl.training.step import Step


class InformationLog:
    def __init__(
        self, run: Run, estimator: InformationEstimator | None, step: Step, done: int, trackers: Sequence[Any]
    ) -> None:
        """Lines after step `done` are dropped even with no `estimator`: they may be of weights that a crash lost."""
        self._estimator, self._step, self._path = estimator, step, run.information
        ours = step.processes.on_main(self._is_ours)
        if estimator and not ours:
            raise not_ours(self._path)
        keeps = step.processes.is_main and ours and (estimator or self._path.exists())
        self._lines = MetricsLog(self._path, done, trackers) if keeps else None

    def _is_ours(self) -> bool:
        # A crash may have left the file empty, or cut its first line.
        start = b'{"format_version"'
        return not self._path.exists() or start.startswith(self._path.read_bytes()[: len(start)])

    def measure(self, step: int, epoch: float) -> None:
        processes = self._step.processes
        if not self._estimator or processes.on_main(lambda: step in {row["step"] for row in read_rows(self._path)}):
            return
        self._step.share_batch_norm()
        result = self._estimator(self._step.module.model)
        if self._lines:
            self._lines.write({"format_version": FORMAT_VERSION, "step": step, "epoch": epoch, **result})
            log.info(
                f"Step {step}: I(Z;S) is {result['i_z_s']:.2f} nats, "
                f"and S leaves {result['unexplained_by_s']:.0%} of Z unexplained."
            )
