"""Attention masks in their final form. transformers would inspect a plain one, and so make the host wait for a GPU."""

from typing import Any

import torch
from torch import Tensor


def masking(network: Any, mask: Tensor) -> dict[str, Any]:
    """The arguments for an attention mask (texts, length). It is made ready only for GPT-2 on a GPU."""
    if mask.is_cpu or network.config.model_type != "gpt2" or network.config._attn_implementation != "sdpa":
        return {"attention_mask": mask}
    causal = torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()
    # Starting a cache of keys and values would wait too.
    return {"attention_mask": mask.bool()[:, None, None] & causal, "use_cache": False}
