"""`--dimensions`: a matrix for each side that leads from its embeddings to shorter ones."""

import torch
from torch import Tensor
from torch.nn import functional as F

from vtssl.training.recall import PairFeatures

MOST_TO_FIT = 4000
_STEPS, _BATCH, _LEARNING_RATE = 200, 512, 1e-3


def fit_maps(pairs: PairFeatures, dimensions: int, temperature: float) -> dict[str, Tensor]:
    """Starts from the principal components, and then learns to rank images and texts as the full embeddings do."""
    sides = F.normalize(pairs.images), F.normalize(pairs.texts)
    axes = torch.linalg.eigh(sum(side.T @ side for side in sides)).eigenvectors.flip(1)[:, :dimensions].T
    maps = [axes.clone().requires_grad_() for _ in sides]
    optimizer, rng = torch.optim.Adam(maps, _LEARNING_RATE), torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for _ in range(_STEPS):
            rows = pairs.pairs[torch.randperm(len(pairs.pairs), generator=rng)[:_BATCH]].T
            x, s = (side[own] for side, own in zip(sides, rows, strict=True))
            found, wanted = (
                F.normalize(x @ maps[0].T) @ F.normalize(s @ maps[1].T).T / temperature,
                x @ s.T / temperature,
            )
            optimizer.zero_grad()
            (
                F.cross_entropy(found, wanted.softmax(dim=1)) + F.cross_entropy(found.T, wanted.T.softmax(dim=1))
            ).backward()
            optimizer.step()
    return {"image": maps[0].detach(), "text": maps[1].detach()}
