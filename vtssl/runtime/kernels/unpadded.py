"""Unpadded text encoding: all the tokens of a batch pass through the encoder as one row.

Only attention, a small part of the work, sees them padded again, so no text attends to another and
the cost does not grow with the square of the row.
"""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# In these, tokens meet in attention alone, and positions enter through position_ids alone.
PACKABLE = ("bert", "camembert", "distilbert", "electra", "roberta", "xlm-roberta")

# Kernels are built for each shape, so lengths are rounded up to few of them.
_TOKENS_ROUNDED_TO = 16
_ATTENTION = "vtssl_packed"


class Packing(NamedTuple):
    slots: Tensor
    """For each token of the row, its place in the flattened (texts, length) batch."""
    tokens: Tensor
    """(texts, length): for each place of the batch, its token in the row."""

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        """The packing of an attention mask, which is on the host since counting its tokens would wait for a GPU."""
        slots = mask.flatten().nonzero()[:, 0]
        tokens = (mask.flatten().cumsum(dim=0) - 1).clamp(min=0).view_as(mask)
        return cls(F.pad(slots, (0, -len(slots) % _TOKENS_ROUNDED_TO)), tokens)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.slots)[None]

    def unpack(self, row: Tensor) -> Tensor:
        """The padded batch again. Padding gets a copy of some token, which the mask then hides."""
        return row[0].index_select(0, self.tokens.flatten()).unflatten(0, self.tokens.shape)


def allow_packing(network: Any) -> bool:
    """Lets `network` take packed texts from now on, and returns whether it can. Padded ones work as before."""
    if network.config.model_type not in PACKABLE or getattr(network.config, "is_decoder", False):
        return False
    AttentionInterface.register(_ATTENTION, _attend)
    AttentionMaskInterface.register(_ATTENTION, sdpa_mask)
    network.set_attn_implementation(_ATTENTION)
    return network.config._attn_implementation == _ATTENTION


def encode_packed(network: Any, ids: dict[str, Tensor], mask: Tensor, packing: Packing, first_position: int) -> Tensor:
    """The last hidden states, (texts, length, width). `ids` has input_ids, and perhaps token_type_ids."""
    row = network(
        **{name: packing.pack(rows) for name, rows in ids.items()},
        position_ids=packing.slots[None] % mask.shape[1] + first_position,
        # transformers hands a mask of four dimensions to the attention as it is.
        attention_mask=mask.bool()[:, None, None],
        packing=packing,
    )
    return packing.unpack(row.last_hidden_state)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key, value = (packing.unpack(part.transpose(1, 2)).transpose(1, 2) for part in (query, key, value))
    attended = F.scaled_dot_product_attention(query, key, value, mask, options["dropout"], scale=options["scaling"])
    return packing.pack(attended.transpose(1, 2)), None


def masking(network: Any, mask: Tensor) -> dict[str, Any]:
    """The arguments for an attention mask (texts, length). GPT-2 would inspect a plain one, and wait for a GPU."""
    if mask.is_cpu or network.config.model_type != "gpt2" or network.config._attn_implementation != "sdpa":
        return {"attention_mask": mask}
    causal = torch.ones(mask.shape[1], mask.shape[1], dtype=torch.bool, device=mask.device).tril()
    # Starting a cache of keys and values would wait too.
    return {"attention_mask": mask.bool()[:, None, None] & causal, "use_cache": False}
