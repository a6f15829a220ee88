"""Runs the stages of a plan in turn. After each, model/ is the best so far, and what is left may be planned anew."""

import gc
import time
from contextlib import closing
from functools import partial

from vtssl.console import log
from vtssl.network.files import saved_weights
from vtssl.network.trainable import set_image_size, synchronise_batch_norm
from vtssl.registry import STAGES, resolve
from vtssl.runtime.kernels.precision import gpu_kernels
from vtssl.settings.plan import Plan
from vtssl.storage.runs import MODEL_DESCRIPTION, chose_start
from vtssl.training import guards
from vtssl.training.checkpoints import begin_model, read_progress
from vtssl.training.job import Job, Kept
from vtssl.training.start import await_start, is_resized, keep_start, saved_start, start_scores
from vtssl.training.student import compare_with_teacher
from vtssl.training.verdict import verdict
from vtssl.training.wrong_pairs import check_pairs


def run_stages(job: Job) -> None:
    with closing(job.start_writer):
        _run_stages(job)


def _run_stages(job: Job) -> None:
    config, processes, began = job.plan.config, job.place.processes, time.monotonic()
    index, kept = first_stage(job), Kept()
    with guards.explaining_failures(job.pairs_at_once(config)):
        _prepare(job, index)
    while index < len(job.plan.stages):
        job.take_data(job.plan.stages[index])
        work, first = resolve(STAGES[job.plan.stages[index].name])(job, index), job.plan.steps_before(index)
        job.record()
        with guards.explaining_failures(job.pairs_at_once(config)), gpu_kernels(job.launch.precision, tune=True):
            kept = work.run()
        await_start(job)
        if not job.checkpoint:
            job.budget.note(job.plan, index, time.monotonic() - began)
        job.checkpoint, began, index = None, time.monotonic(), index + 1
        del work
        gc.collect()  # DDP's hooks on the weights, and FSDP's shards.
        is_stopped = job.progress.step < job.plan.steps_before(index)
        job.plan = job.plan if is_stopped else _revised(job, index, has_paid(kept, first))
        job.record()
        if is_stopped or index == len(job.plan.stages):
            break
        is_new = kept.get("fitted") if first == job.progress.step else has_paid(kept, first)
        if is_new:
            processes.on_main(partial(_save, job, kept, is_finished=False))
    if "start" in kept or "fitted" in kept:
        log.info(verdict(kept | {"taken": job.progress.step}, config))
    compared = compare_with_teacher(job)
    processes.on_main(partial(_save, job, kept and kept | compared, is_finished=True))
    if early := job.budget.why_early(_reason(job, kept)):
        log.info(early)


def first_step(job: Job) -> int:
    return read_progress(job.checkpoint)["step"] if job.checkpoint else 0


def first_stage(job: Job) -> int:
    return job.plan.index_at(first_step(job)) if job.checkpoint else 0


def has_paid(kept: Kept, first: int) -> bool:
    """Whether the weights are of the stage that began at the step `first`."""
    return "start" not in kept or kept["step"] > first


def _prepare(job: Job, index: int) -> None:
    config, stage, (device, processes, _) = job.plan.config, job.plan.stages[index], job.place
    # Or a stop in the new stages would leave what looks like the end of them.
    if (job.budget.is_planning or not job.checkpoint) and (kept := processes.on_main(job.run.read_kept)):
        processes.on_main(lambda: job.run.write_kept(kept | {"finished": False}))
    job.take_data(stage)
    if not job.checkpoint and is_resized(job):
        keep_start(job)
        job.selection.follow(stage.config.train, job.val_identity(), names=())
        job.selection.begin(start_scores(job, stage.config))
        set_image_size(job.model, stage.config.data.image_size)
    check_pairs(job)
    synchronised = config.train.sync_batch_norm and not config.image.frozen_batch_norm
    if synchronised and processes.count > 1 and device.type != "cpu":
        synchronise_batch_norm(job.model)


def _revised(job: Job, done: int, paid: bool) -> Plan:
    """A resumed run keeps its stored steps, and so ends as it would have if the machine had been as measured."""
    plan, budget = job.plan, job.budget
    if budget.is_planning:
        if (revised := budget.planned(plan, done, paid)).stages[done:] and len(revised.stages) != len(plan.stages):
            log.info("\n".join(budget.describe(revised, job.progress.step, done)))
        return revised
    goes_deeper = done < len(plan.stages) and plan.stages[done].blocks > job.usual.stages[-1].blocks
    return plan.with_stages(plan.stages[:done]) if goes_deeper and not paid else plan


def _save(job: Job, kept: Kept, is_finished: bool) -> None:
    run, taken = job.run, job.progress.step
    model = saved_start(job) if chose_start(kept) and is_resized(job) else job.model
    # The record comes first, and the model's step then tells that it is of that model.
    if run.model_step() == taken:
        (run.model / MODEL_DESCRIPTION).unlink()
    if kept:
        run.write_kept(kept | {"taken": taken} | ({} if is_finished else {"finished": False}))
    begin_model(run, model, saved_weights(model), taken, job.trained_on)()


def _reason(job: Job, kept: Kept) -> str:
    plan, last = job.plan, len(job.plan.stages) - 1
    if not job.budget.is_planning:
        return "its steps were planned by an earlier command"
    if plan.classifies and not job.usual.steps:
        return "there are too few validation images to show whether training the towers would help"
    if job.progress.step < plan.steps or not has_paid(kept, plan.steps_before(last)):
        return "its last stage had stopped gaining"
    if plan.steps >= job.usual.steps and not plan.config.train.fit_to_data:
        return "it has done its train.epochs or train.steps"
    return "no further stage is of use in the time that is left"
