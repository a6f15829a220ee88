"""When checkpoints are written."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from vtssl.network.files import host_copy, saved_weights
from vtssl.runtime.sharded import mesh_of
from vtssl.settings.sections import Train
from vtssl.training.checkpoints import begin_checkpoint, begin_model, write_sharded
from vtssl.training.job import Job
from vtssl.training.progress import Next, Progress
from vtssl.training.writer import Writer

_SECONDS_BETWEEN_MODELS = 120


class Checkpointer:
    """Each of `stateful` has state_dict and load_state_dict. `before` runs before each checkpoint."""

    def __init__(
        self, job: Job, settings: Train, progress: Progress, stateful: Mapping[str, Any], before: Callable[[], None]
    ) -> None:
        self._job, self._settings, self._progress, self._stateful = job, settings, progress, stateful
        self._before, self._writer = before, Writer()
        self._saved_step, self._model_saved = progress.step, time.monotonic()
        self._processes, self._is_sharded = job.place.processes, bool(mesh_of(job.model))

    @property
    def has_failed(self) -> bool:
        return self._writer.has_failed

    def after_step(self, then: Next, found_best: bool, is_needed: bool) -> None:
        """Every process must call it."""
        is_last = then is not Next.GO_ON
        if is_last or is_needed or self._progress.step % self._settings.checkpoint_every == 0:
            self.save(wait=is_last)
        if found_best and not is_last and self._processes.on_main(self._is_model_old):
            self._save_best()

    def save(self, wait: bool = True) -> None:
        """Every process must call it. Without `wait`, what is not sharded is written while training goes on."""
        job, on_main = self._job, self._processes.on_main
        if self._is_sharded and on_main(lambda: self._saved_step != self._progress.step):
            on_main(self._writer.wait)
            write_sharded(job.run, job.model, self._stateful, self._processes)
        on_main(lambda: self._save_whole(wait))

    def save_alone(self) -> bool:
        """For when the other processes may be anywhere. Returns whether this one could save."""
        if is_able := self._processes.is_main and not self._is_sharded:
            self._save_whole(wait=True)
        return is_able

    def _save_whole(self, wait: bool) -> None:
        if self._saved_step != self._progress.step:
            self._writer.wait()
            self._saved_step, job, keep = self._progress.step, self._job, self._settings.keep_checkpoints
            self._before()
            write = begin_checkpoint(job.run, job.model, self._stateful, self._progress, keep, job.note_training())
            self._writer.submit(write)
        if wait:
            self._writer.wait()

    def close(self) -> None:
        self._writer.close()

    def _is_model_old(self) -> bool:
        return time.monotonic() - self._model_saved > _SECONDS_BETWEEN_MODELS

    def _save_best(self) -> None:
        """Renews model/ now and then, so that a run which is stopped leaves its best weights ready to use."""
        job, step = self._job, self._progress.step
        self.save(wait=False)
        weights = host_copy(saved_weights(job.model), self._processes.is_main)
        self._processes.on_main(
            lambda: self._writer.submit(begin_model(job.run, job.model, weights, step, job.trained_on))
        )
        self._model_saved = time.monotonic()
