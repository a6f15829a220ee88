"""The terms of Tsai et al. (2020) as plain functions of tensors, for use in any training loop."""

from vtssl.objectives.contrastive import cpc, js
from vtssl.objectives.predictive import forward_predictive, inverse_predictive

__all__ = ["cpc", "forward_predictive", "inverse_predictive", "js"]
