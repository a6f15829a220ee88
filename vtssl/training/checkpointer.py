"""When checkpoints are written."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from vtssl.settings.sections import Train
from vtssl.training.checkpoints import begin_checkpoint, begin_model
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

    @property
    def has_failed(self) -> bool:
        return self._writer.has_failed

    def after_step(self, then: Next, found_best: bool, is_needed: bool) -> None:
        """Every process must call it."""
        on_main, is_last = self._job.place.processes.on_main, then is not Next.GO_ON
        if is_last or is_needed or self._progress.step % self._settings.checkpoint_every == 0:
            on_main(lambda: self.save(wait=is_last))
        if found_best and not is_last:
            on_main(self._save_best)

    def save(self, wait: bool = True) -> None:
        """For the main process alone. Without `wait`, the checkpoint is written while training goes on."""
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

    def _save_best(self) -> None:
        """Renews model/ now and then, so that a run which is stopped leaves its best weights ready to use."""
        if time.monotonic() - self._model_saved > _SECONDS_BETWEEN_MODELS:
            self.save(wait=False)
            self._writer.submit(begin_model(self._job.run, self._job.model, self._progress.step, self._job.trained_on))
            self._model_saved = time.monotonic()
