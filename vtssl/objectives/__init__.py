"""The terms of Tsai et al. (2020) as plain functions of tensors, for use in any training loop."""

from vtssl.objectives.contrastive import cpc
from vtssl.objectives.predictive import inverse_predictive

__all__ = ["cpc", "inverse_predictive"]
