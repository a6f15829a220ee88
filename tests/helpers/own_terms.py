"""Terms as a user would write them."""

import torch
from torch import nn
from torch.nn import functional as F

import vtssl


class Decorrelation(nn.Module):
    """Barlow Twins behind a linear layer and a BatchNorm. No part of it is a sum over rows."""

    def __init__(self, width):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.expander = nn.Sequential(nn.Linear(width, 5, bias=False), nn.BatchNorm1d(5, affine=False))
        self.scale = nn.Parameter(torch.tensor(0.7))

    def forward(self, x, s):
        correlations = self.expander(x).T @ self.expander(s) / len(x)
        return (self.scale * correlations - torch.eye(5, device=x.device)).square().sum()


class WeightedDistance(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weights = nn.Parameter(torch.linspace(0.5, 1.5, width))

    def forward(self, x, s):
        return (self.weights * (x - s).square()).sum(dim=1).mean()


def accuracy(x, s):
    """A metric with no gradient."""
    found = (F.normalize(x) @ F.normalize(s).T).argmax(dim=1)
    return (found == torch.arange(len(x), device=x.device)).double().mean()


def own_terms():
    """For the model of `support.tiny`."""
    return {
        "barlow": vtssl.Term(Decorrelation(8), weight=0.4, joint=True),
        "distance": vtssl.Term(WeightedDistance(16), weight=0.2, on="features"),
        "accuracy": vtssl.Term(accuracy, weight=0, joint=True),
    }
