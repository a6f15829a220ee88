"""A run's starting weights: the copy that evaluations compare with, and the score that every stage has to beat."""

from collections.abc import Mapping
from dataclasses import replace

from vtssl.network.cached import CachedTower
from vtssl.network.files import host_copy, restore_model, saved_weights
from vtssl.network.model import Model
from vtssl.runtime.distributed import ALONE, Processes
from vtssl.runtime.folders import from_main
from vtssl.settings.config import Config
from vtssl.training.checkpoints import begin_model
from vtssl.training.job import Job
from vtssl.training.recall import MOST_TO_CHOOSE_BY, Recall, Scores


def keep_start(job: Job, wait: bool = False) -> None:
    """Saves the model as a run of no steps, unless an earlier stage has. The work may go on until `await_start`."""
    if not job.has_kept_start:
        job.has_kept_start = True
        job.record()
        job.place.processes.on_main(lambda: _save(job, needs_copy=not wait))
    if wait:
        await_start(job)


def await_start(job: Job) -> None:
    """Before anything else is saved."""
    job.place.processes.on_main(job.start_writer.wait)


def is_resized(job: Job) -> bool:
    """Whether the model trains at another resolution than its start has."""
    return job.plan.stages[0].config.data.image_size != job.plan.config.data.image_size


def saved_start(job: Job, processes: Processes = ALONE) -> Model:
    """All of the `processes` must call it."""
    with from_main(job.run.untrained.model, processes) as folder:
        model = restore_model(folder).to(job.model.device)
        processes.collect(None)  # Another may still be reading this one's copy.
    return model


def recall_of(
    job: Job,
    config: Config,
    model: Model | None = None,
    kind: type[Recall] = Recall,
    frozen: Mapping[str, CachedTower] | None = None,
) -> Recall:
    """Scores the job's model, or another, on the present stage's validation set."""
    assert job.val and job.val.records
    frozen = job.frozen_parts(config, model) if frozen is None else frozen
    return kind(model or job.model, job.val.records, frozen, job.place.processes, MOST_TO_CHOOSE_BY)


def start_scores(job: Job, config: Config, model: Model | None = None) -> Scores:
    scores = recall_of(job, config, model)()
    assert scores is not None
    return scores


def _save(job: Job, needs_copy: bool) -> None:
    run, config, weights = job.run, job.plan.config, saved_weights(job.model)
    weights = host_copy(weights) if needs_copy else weights
    own = config.changed({"out": str(run.untrained.path), "train.steps": 0, "train.minutes": None})
    run.untrained.record(own, replace(job.launch, steps=0, stages=[]))
    job.start_writer.submit(begin_model(run.untrained, job.model, weights, 0, job.trained_on))
    # With train.keep best, they are the best so far. A run that had ended with no steps has better ones.
    if config.train.keep == "best" and job.plan.steps and not run.read_kept().get("fitted"):
        run.drop_kept()
        job.start_writer.submit(begin_model(run, job.model, weights, 0, job.trained_on))
