"""Ways to shorten a run's embeddings, each fitted on its training pairs, and the mean recall that they keep."""

import argparse
import itertools
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

import vtssl
from vtssl.data.sampling.portions import portion
from vtssl.data.sources.splits import Splits
from vtssl.export.dimensions import MOST_TO_FIT, fit_maps
from vtssl.export.proof import embedded
from vtssl.network.cached import frozen_parts
from vtssl.network.heads.canonical import Canonical, Moments
from vtssl.objectives import cpc, inverse_predictive
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.settings.costs import FEW_CAPTIONS
from vtssl.storage.runs import Run
from vtssl.training.recall import PairFeatures

Maps = tuple[Tensor, Tensor]


def principal(train: PairFeatures, size: int) -> Maps:
    both = F.normalize(torch.cat([train.images, train.texts]))
    axes = torch.linalg.eigh(both.T @ both).eigenvectors.flip(1)[:, :size].T
    return axes, axes


def canonical(train: PairFeatures, size: int) -> Maps:
    moments = Moments(train.images.shape[1], train.texts.shape[1])
    moments.add(F.normalize(train.images[train.pairs[:, 0]]), F.normalize(train.texts[train.pairs[:, 1]]))
    found, mean = (fit := Canonical(moments)).directions(1.0, size), F.normalize(fit.s_mean, dim=0)
    sides = found.x, found.s - (found.s @ mean).outer(mean)
    return tuple((found.correlations[:, None] * side).float() for side in sides)


def trained(train: PairFeatures, sizes: list[int], temperature: float, inverse: float, steps: int) -> Maps:
    """Linear heads under the contrastive loss. With several `sizes` they are nested, as in Matryoshka training."""
    maps = [axes.clone().requires_grad_() for axes in principal(train, max(sizes))]
    optimizer, rng = torch.optim.Adam(maps, 1e-3), torch.Generator().manual_seed(0)
    for _ in range(steps):
        rows = train.pairs[torch.randperm(len(train.pairs), generator=rng)[:512]].T
        sides = [F.normalize(side[own]) @ axes.T for side, own, axes in zip(train[:2], rows, maps, strict=True)]
        optimizer.zero_grad()
        parts = ([F.normalize(side[:, :size]) for side in sides] for size in sizes)
        sum(cpc(*part, temperature) + inverse * inverse_predictive(*part) for part in parts).backward()
        optimizer.step()
    return tuple(axes.detach() for axes in maps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--test", help="score this manifest, in place of the run's validation set")
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--steps", type=int, default=200)
    given = parser.parse_args()
    model, config = vtssl.load(given.run), (run := Run(given.run)).read_config()
    splits = Splits(config.for_evaluation({"data.test": given.test}).data, trained_on=model.trained_on)
    frozen = frozen_parts(model, config, run.cache(config), choose_precision("auto", model.device))
    records = portion(splits.train, MOST_TO_FIT, FEW_CAPTIONS), splits.scored("test" if given.test else "val").records
    train, scored = (embedded(model, own, frozen, len(own)) for own in records)
    sizes, temperature = given.sizes, model.log_temperature.exp().item()
    nested = trained(train, sizes, temperature, 0, given.steps)
    ways = {
        "`--dimensions`": lambda size: fit_maps(train, size, temperature).values(),
        "principal components": lambda size: principal(train, size),
        "canonical correlations": lambda size: canonical(train, size),
        "nested heads": lambda size: [axes[:size] for axes in nested],
    }
    for weight in (0, 0.5, 2):
        name = "heads for one size" + f", with L_IP at {weight}" * bool(weight)
        ways[name] = lambda size, weight=weight: trained(train, [size], temperature, weight, given.steps)
    whole = scored.scored(scored.images, scored.texts).score
    print(f"| Mean recall, of {100 * whole:.1f} in all {scored.images.shape[1]} dimensions", *sizes, "", sep=" | ")
    print("|---" * (1 + len(sizes)) + "|")
    for name, way in ways.items():
        shorter = (itertools.starmap(F.linear, zip(scored[:2], way(size), strict=True)) for size in sizes)
        print(
            f"| {name}", *(f"{100 * scored.scored(*sides).score:.1f}" for sides in shorter), "", sep=" | ", flush=True
        )


if __name__ == "__main__":
    main()
