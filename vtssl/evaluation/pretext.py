"""The pretext task: how well a tower that trained alone does its own task on held-out data."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.console import log, track
from vtssl.data.images.decoding import BadImage
from vtssl.data.records import Records
from vtssl.data.sampling.samplers import IndexSampler
from vtssl.errors import InputError
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.network.heads.language_model import LanguageModel
from vtssl.network.heads.predictor import Targets, counted
from vtssl.network.model import Model
from vtssl.runtime.distributed import Processes
from vtssl.seeds import stable_hash
from vtssl.storage.runs import Result
from vtssl.tasks.base import Task, task_of
from vtssl.tasks.batch import Collator, Pair
from vtssl.threads import batched

_AT_ONCE = 32
_SENTENCES_FOR_UNIGRAMS = 500_000
# The sums that are kept for each record, since the bootstrap draws whole records.
_TARGETS, _RIGHT, _NATS, _GUESSED, _GUESS_NATS = range(5)


class Pretext(Evaluation):
    title, baseline = "Pretext task", "Without the input"
    metrics = {"perplexity": "Perplexity", "top1": "Top-1 accuracy", "sentences_top1": "Sentence pairs judged right"}
    counts = "{targets:,} targets in {count:,} {split} {unit}."
    headlines = {"perplexity": "perplexity on held-out text", "top1": "of its predictions of the {signal} are right"}

    def applies(self, context: Context) -> bool:
        task = task_of(context.config)
        return task.is_pretext and len(task.select(context.held_out, lambda _: None)) > 0

    def run(self, context: Context) -> Result:
        return _score(context, task_of(context.config))


def _score(context: Context, task: Task) -> Result:
    model, config, val, head = context.model, context.config, context.held_out, context.model.predictor
    sampler = task.sampler(val, context.processes.warn, training=False)
    # A language model's baseline is the frequency of each token in the training set.
    guesses = {"forward": _unigrams(model, head, context.source.train)} if isinstance(head, LanguageModel) else {}
    sums = _sums(model, task, sampler, guesses, context.processes)
    if not sums[0, :, _TARGETS].any():
        raise InputError(f"{val.source} has nothing to predict. Name more with --data.{context.run.split}.")
    result: dict[str, Any] = {
        "split": context.run.split,
        "data": val.source,
        "targets": int(sums[0, :, _TARGETS].sum()),
    }
    if config.task.needs.images:
        read = int(np.count_nonzero(sums[0, :, _TARGETS]))
        result |= {"images": read, "unreadable_images": len(sampler.records) - read}
    else:
        result["texts"] = sampler.epoch_size
    groups = bootstrap.groups_of(sampler.records)
    for term, own in zip(head.terms, sums, strict=True):
        name = "top1" if term == "forward" else f"{term}_top1"
        result |= _figure(name, own, groups, _RIGHT, _GUESSED)
        if term in guesses:
            nats = _figure("perplexity", own, groups, _NATS, _GUESS_NATS, math.inf)
            result["perplexity_resamples"] = np.exp(nats.pop("perplexity_resamples").clip(max=700))
            result |= {key: math.exp(min(value, 700)) for key, value in nats.items()}
    return result


def _sums(
    model: Model, task: Task, sampler: IndexSampler, guesses: dict[str, Tensor], processes: Processes
) -> np.ndarray:
    """The five sums above, for each term and each record."""
    collator, head, config = task.collator(model, False, {}), model.predictor, task.config
    sums = torch.zeros(len(head.terms), len(sampler.records), 5, dtype=torch.float64)
    rows = processes.share(sampler.epoch_size)
    pairs = _pairs(
        collator, sampler, track(rows, "Predicting", len(rows), show=processes.is_main), task.passes, config.seed
    )
    with model.inferring():
        for batch in batched(pairs, _AT_ONCE):
            owners, (x, s, *_) = (
                torch.tensor([owner for owner, _ in batch]),
                collator.collate([pair for _, pair in batch]),
            )
            logits = head(model.first_tower, x.to(model.device) if isinstance(x, Tensor) else x, s)
            for own, term in zip(sums, head.terms, strict=True):
                asked = counted(targets := cast(Targets, s)[term])
                own.index_add_(
                    0, owners[asked.nonzero()[:, 0]], _scores(logits[term], targets[asked], guesses.get(term))
                )
    # Alone, they stay on the CPU: Apple's GPUs have no float64.
    sums = processes.sum(sums.to(model.device)).cpu() if processes.count > 1 else sums
    if not sums.isfinite().all():
        raise InputError("The model's predictions are not finite. Train it again, with a lower train.lr.")
    return sums.numpy()


def _pairs(collator: Collator, sampler: IndexSampler, rows: Any, passes: int, seed: int) -> Iterator[tuple[int, Pair]]:
    """Yields pairs with their records' numbers. They are the same for any weights and any number of processes."""
    for row in rows:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(stable_hash(seed, "pretext", row))
            try:
                made = [collator.make(sampler.sample(row, epoch)) for epoch in range(passes)]
            except BadImage as error:
                log.warning(f"{error} It is left out.")
                continue
        yield from ((sampler.record_of(row), pair) for pair in made)


def _scores(logits: Tensor, targets: Tensor, guess: Tensor | None) -> Tensor:
    """A row of sums for each target. With no `guess`, the baseline is chance."""
    nats = F.cross_entropy(logits, targets.to(logits.device), reduction="none").cpu()
    ones, right = torch.ones_like(nats), logits.argmax(dim=1).cpu() == targets
    guessed = (ones / logits.shape[1], ones) if guess is None else (targets == guess.argmax(), -guess[targets])
    return torch.stack([part.double() for part in (ones, right, nats, *guessed)], dim=1)


def _unigrams(model: Model, head: LanguageModel, train: Records) -> Tensor:
    """The log-frequency of each token in the training set, with add-one smoothing."""
    tokenizer = model.needed_text_tower().tokenizer
    counts = torch.ones(len(tokenizer.inner), dtype=torch.float64)
    every = math.ceil(len(train.captions) / _SENTENCES_FOR_UNIGRAMS) or 1
    for sentences in batched(itertools.islice(train.captions, 0, None, every), 1024):
        tokens = tokenizer.encode(sentences, return_special_tokens_mask=True)
        counts += tokens["input_ids"][head.eligible(tokens)].bincount(minlength=len(counts))
    return (counts / counts.sum()).log()


def _figure(name: str, sums: np.ndarray, groups: np.ndarray, own: int, guessed: int, most: float = 1) -> Result:
    def statistic(drawn: np.ndarray) -> float:
        return drawn @ sums[:, own] / (drawn @ sums[:, _TARGETS])

    baseline = float(sums[:, guessed].sum() / sums[:, _TARGETS].sum())
    return bootstrap.with_intervals({name: statistic}, groups, most) | {f"baseline_{name}": baseline}
