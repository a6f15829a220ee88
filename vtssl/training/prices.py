"""Measures what this machine takes for a run's work, on a few of its examples."""

import copy
import gc
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

from vtssl.data.sampling.portions import distinct_captions
from vtssl.network.cached import CachedTower
from vtssl.network.trainable import rehearsing
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.kernels.precision import gpu_kernels
from vtssl.settings.config import Config
from vtssl.settings.costs import Costs, Prices
from vtssl.tasks.base import task_of
from vtssl.tasks.batch import Batch
from vtssl.training.job import Job
from vtssl.training.module import TrainingModule
from vtssl.training.parallel import Parallel
from vtssl.training.pipeline import BatchPipeline, loader_workers
from vtssl.training.step import Step

# A CPU's time is in proportion to the batch from about here on. A GPU's is not, so it gets its real share.
_ROWS_ON_A_CPU = 12


def measured_costs(job: Job) -> Costs:
    """Every process measures, as they will all work at once, and all go by what the main one finds."""
    *earlier, last = job.usual.stages
    # The prices of whole towers say nothing of a stage that runs from the cache.
    apart = [stage.config for stage in earlier if stage.trains and 0 < stage.blocks < last.blocks]
    measured = [_measured(job, config) for config in (job.plan.config, *apart)]
    (prices, *of_blocks), splits = job.place.processes.broadcast(measured), {"train": job.whole, "val": job.whole_val}

    @cache
    def counts(split: str, captions: int | None) -> list[int] | None:
        records = (sampler := splits[split]) and sampler.records
        return distinct_captions(records, captions).tolist() if records and len(records.captions) else None

    def texts(split: str, images: int | None, captions: int | None) -> int:
        if not (found := counts(split, captions)):
            return (images or 0) * job.plan.config.data.captions_per_image
        return found[min(images or len(found), len(found) - 1)]

    return Costs(job.usual, prices, texts, *of_blocks)


def _measured(job: Job, config: Config) -> Prices:
    (device, processes, _), precision = job.place, job.launch.precision
    most = min(job.pairs_at_once(config), job.whole.epoch_size)
    rows = max(2, min(most, _ROWS_ON_A_CPU) if device.type == "cpu" else most)
    resident = psutil.Process().memory_info().rss
    # Nothing may come before the first step: no workers, no compiling, and no images that are resized ahead.
    plain = config.changed({"train.batch_size": rows, "data.workers": 0, "train.compile": False, "train.steps": 0})
    if not any(config.weights.values()):  # It stands in for the user's terms, whose state must not change.
        plain = plain.changed({"objective.contrastive": 1.0})
    sampler = copy.copy(job.whole)
    sampler.batch_size = rows
    with rehearsing(job.model, config) as model, tempfile.TemporaryDirectory() as folder, gpu_kernels(precision):
        started = time.perf_counter()
        module = TrainingModule(model, plain, precision).prepare()
        frozen = job.frozen_parts(plain, model, Path(folder))
        setup = time.perf_counter() - started
        data = BatchPipeline(task_of(plain, job.own.transform), sampler, model, frozen, ALONE)
        batch, new, loading = _encoding_prices(data)
        sizes = _by_side({name: _bytes_of_an_input(tower) for name, tower in frozen.items()})
        fixed, row, forward, activations = _step_prices(job.parallel(module, frozen), plain, batch)
        gc.collect()  # DDP's hooks on the weights, and FSDP's shards.
        trained = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        blocks = len(images.blocks.modules) if (images := model.image_tower) and images.trunk else 0
    loading /= 1 + loader_workers(config, device)
    image, uncached = (new["image"] + loading, 0.0) if "image" in new else (0.0, loading)
    count = processes.count
    return Prices(
        image=image / count,
        text=new.get("text", 0.0) / count,
        forward=(forward + uncached) / count,
        step=fixed,
        row=(row + uncached) / count,
        setup=setup,
        image_bytes=sizes.get("image", 0),
        text_bytes=sizes.get("text", 0),
        weight_bytes=sum(weight.nbytes for weight in model.parameters()),
        trained_bytes=trained,
        activation_bytes=activations,
        resident_bytes=resident,
        blocks=blocks,
        smaller_size=images.smaller_size() if images else None,
        processes=count,
        shards=count if config.train.sharded else 1,
    )


def _encoding_prices(data: BatchPipeline) -> tuple[Batch, dict[str, float], float]:
    """A batch, the seconds of a new input on each cached side, and those of loading an example.

    Each is the lower of two tries, since the first warms the kernels up.
    """
    new: dict[str, list[float]] = {}
    loading = []
    with closing(data.batches(range(2))) as batches:
        for _ in range(2):
            started = time.perf_counter()
            batch, _ = next(batches)
            loading.append(time.perf_counter() - started - sum(spent for _, spent in data.new_inputs.values()))
            for side, (count, spent) in data.new_inputs.items():
                new.setdefault(side, []).extend([spent / count] if count else [])
    each = _by_side({name: min(tries) for name, tries in new.items() if tries})
    return batch, each, min(loading) / data.sampler.batch_size


def _by_side(values: dict[str, float]) -> dict[str, float]:
    """A teacher's towers count with the student's."""
    sides = {name: name.split()[-1] for name in values}
    return {side: sum(values[name] for name, own in sides.items() if own == side) for side in sides.values()}


def _bytes_of_an_input(tower: CachedTower) -> float:
    return sum(file.stat().st_size for file in tower.cache.store.folder.glob("*")) / max(1, tower.computed)


def _step_prices(parallel: Parallel, config: Config, batch: Batch) -> tuple[float, float, float, float]:
    """The seconds of a step without and for each example, those of a forward pass, and an example's activations."""
    rows, step, saved = config.train.batch_size, Step(parallel, config), dict[int, int]()

    def note(tensor: Tensor) -> Tensor:
        if not isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step(batch, -1, 0.0, [])
    fewer = max(2, rows // 3)
    small = Step(parallel, config.changed({"train.batch_size": fewer}))
    small.optimizer = step.optimizer  # A second set of moments might not fit.
    part = batch.map(lambda tensor: tensor[: len(tensor) * fewer // rows])
    small(part, -1, 0.0, [])
    fixed, row = _line(lambda: step(batch, -1, 0.0, []), rows, lambda: small(part, -1, 0.0, []), fewer)
    step.measure(batch, rows)
    _, forward = _line(lambda: step.measure(batch, rows), rows, lambda: small.measure(part, fewer), fewer)
    step.close()
    return fixed, row, forward, sum(saved.values()) / rows


def _line(whole: Callable[[], object], rows: int, part: Callable[[], object], fewer: int) -> tuple[float, float]:
    """The seconds without and for each row, from two sizes. Noise may not put the slope outside what is plausible."""
    long, short = _seconds(whole), _seconds(part)
    slope = (long - short) / (rows - fewer) if rows > fewer else long / rows
    slope = min(long / rows, max(long / rows / 4, slope))
    return long - rows * slope, slope


def _seconds(work: Callable[[], object]) -> float:
    """A step waits for its device, so this is its true time on a GPU too."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
