"""transformers' own language-model heads, on states that a text tower has already computed.

A head's layers have no common name or order, so the whole model is kept, with a body that hands on what it is given.
It then scores only the tokens that are asked for.
"""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.towers.networks import loading_of, quiet
from vtssl.network.towers.text import TextTower


class LanguageHead(nn.Module):
    def __init__(self, tower: TextTower, family: Any, published: str | None = None) -> None:
        """`family` is a class such as AutoModelForMaskedLM, and `published` a model whose head to start from."""
        super().__init__()
        with quiet():
            network, self.loaded = _network(family, tower.plain_config(), published)
        setattr(network, network.base_model_prefix, tower.backbone)
        network.tie_weights()
        self.network, tokens = network.eval(), tower.example()
        with torch.no_grad():
            expected = network(**tokens)[0][tokens["attention_mask"].bool()]
            setattr(network, network.base_model_prefix, _Body())
            states = tower.states(tokens)
            found = self(states[tokens["attention_mask"].bool()], states[:, 0])[0]
        if not torch.allclose(found, expected, atol=1e-3 * expected.abs().max().item()):
            raise InputError(f"The head of {network.config.model_type} cannot be run apart. Choose another text.name.")

    def forward(self, states: Tensor, pooled: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The logits (tokens, vocabulary) of states (tokens, width), and (texts, 2) if it judges sentence pairs."""
        output = self.network(inputs_embeds=states[None], pooled=pooled)
        return output[0][0], output.get("seq_relationship_logits", output.get("sop_logits"))

    def with_backbone(self, tower: TextTower) -> Any:
        """The whole transformers model, which shares its weights with the tower and this head."""
        whole = copy.deepcopy(self.network, {id(weight): weight for weight in self.network.parameters()})
        setattr(whole, whole.base_model_prefix, tower.backbone)
        return whole


class _Body(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, pooled: Tensor | None = None, **__: Any) -> "_Output":
        return _Output(last_hidden_state=inputs_embeds, pooler_output=pooled)


class _Output(SimpleNamespace):
    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state, self.pooler_output)[index]

    def __getattr__(self, name: str) -> None:
        """None for attentions, caches and the like, which a head only passes on."""


def _network(family: Any, config: Any, published: str | None) -> tuple[Any, list[str]]:
    """The whole model, and the names of the head's weights that were loaded from `published`."""
    if published is None:
        return family.from_config(config, dtype=torch.float32, trust_remote_code=False), []
    network, loading = family.from_pretrained(**loading_of(published), config=config)
    if missing := sorted(loading["missing_keys"]):
        log.warning(
            f"{published} lacks {len(missing)} weights of this head, such as {missing[0]}. They start at random."
        )
    body = f"{network.base_model_prefix}."
    return network, [name for name in network.state_dict() if name not in missing and not name.startswith(body)]
