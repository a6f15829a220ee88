"""One step on a fixed batch, in any number of processes. As a script, it saves what each process found."""

import sys
from pathlib import Path

import torch
from own_terms import own_terms
from support import TINY_BERT, one_tower, stories, tiny
from torch.nn import functional as F

from vtssl.data.records import Records, document
from vtssl.network.starting import starting_model
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.launch import join_launch
from vtssl.runtime.sharded import whole
from vtssl.tasks.base import task_of
from vtssl.tasks.batch import Batch
from vtssl.training.loader import Loader
from vtssl.training.module import TrainingModule
from vtssl.training.parallel import Parallel, Sharded
from vtssl.training.step import Step

ROWS = 11  # Neither two processes nor any micro-batch divides it evenly.
CAPTIONS = [f"a {'big ' * (row % 4)}star number {row % 9}" for row in range(ROWS)]
EXACT = {"image.frozen_batch_norm": True, "text.dropout": 0.0}
SPLITS = {
    "whole": {},
    "micro-batches": {"train.micro_batch_size": 2},
    "one way": {"train.micro_batch_size": 3, "objective.negatives": "one_way"},
}
_SWITCH = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_experts": 32, "router_jitter_noise": 0.0}
_SWITCH |= {"num_layers": 2, "num_sparse_encoder_layers": 1, "num_decoder_layers": 1, "expert_capacity": 999}
EXPERTS = {"text.name": "switch_transformers", "text.options": dict.fromkeys(TINY_BERT) | _SWITCH}
VIEWS = {"data.pairs": "two_views", "objective.negatives": "both_views"}
ALONE_AS = {"objective.contrastive": 0, "objective.inverse": 0, "objective.forward": 0.01}
DECODER = {"objective.forward": 0.7, "decoder.options": {"n_embd": 8, "n_layer": 1, "n_head": 2}}
OBJECTIVES = {
    "captions with all three": DECODER,
    "captions alone": DECODER | {"objective.contrastive": 0, "objective.inverse": 0, "data.captions_per_image": 3},
    "captions from the grid": DECODER | {"decoder.input": "grid", "data.image_size": 64},
    "captions from frozen towers": DECODER | {"image.frozen": True, "text.frozen": True, "decoder.input": "grid"},
    "nt-xent with an mlp": VIEWS | {"head.kind": "mlp"},
    "js": {"objective.bound": "js", "objective.negatives": "one_way"},
    "sigmoid": {"objective.bound": "sigmoid"},
    "all three": VIEWS | {"objective.bound": "js", "objective.forward": 0.01, "objective.reconstruction": "revbce"},
    "mse alone": VIEWS | ALONE_AS,
    "bce alone": VIEWS | ALONE_AS | {"objective.reconstruction": "bce"},
    "two heads": {"head.shared": False, "objective.inverse_on": "projections"},
    "three captions": {"data.captions_per_image": 3},
    "three captions, sigmoid": {"data.captions_per_image": 3, "objective.bound": "sigmoid"},
    "patch dropout": {
        "image.name": "vit_tiny_patch16_224",
        "image.options": dict.fromkeys(["channels", "stem_width", "features"]) | {"embed_dim": 12, "depth": 2},
        "data.image_size": 32,
        "image.patch_dropout": 0.5,
    },
    "activations recomputed": {"train.checkpoint_activations": True},
    "adapters": {"image.lora_rank": 2, "text.lora_rank": 2},
    "last blocks": {"image.trainable_blocks": 2, "text.trainable_blocks": 0},
    "inverse alone": VIEWS | {"objective.contrastive": 0},
}


def prepared(changes, dtype=torch.float64, precision="fp32", device="cpu", wrap=Parallel, processes=ALONE, terms=None):
    """A step, and this process's share of the batch."""
    parts = {key: value for key, value in changes.items() if key.endswith(("lora_rank", "trainable_blocks"))}
    others = {key: value for key, value in changes.items() if key not in parts}
    config = tiny(None, "unused", {"train.batch_size": ROWS, "objective.inverse": 0.3} | others).resolved()
    model = starting_model(config, CAPTIONS)
    if parts:  # They are for pretrained towers.
        config = config.changed(
            parts | {"image.pretrained": True, "text.pretrained": True, "text.vocabulary_size": None}
        )
    with torch.no_grad():
        # timm starts each block's last BatchNorm at zero, which would make most gradients zero.
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    pixels = torch.randint(256, (ROWS, 3, *[config.data.image_size] * 2), dtype=torch.uint8)
    # The last two rows repeat the captions of the first two, in another process's share.
    batch = Batch(
        pixels, model.tokenize(CAPTIONS) if config.has_captions else pixels.roll(1, 3), torch.arange(ROWS)[:, None] % 9
    )
    text_of = torch.arange(ROWS)
    if (each := config.data.captions_per_image) > 1:
        # An image's first and last captions are the same, and its second is another image's first.
        image_of = torch.arange(ROWS).repeat_interleave(each)
        text_of = (image_of + torch.arange(ROWS * each) % each % 2) % ROWS
        batch = Batch(pixels, model.tokenize([CAPTIONS[n] for n in text_of]), torch.stack([image_of, text_of], dim=1))
    if decoder := model.caption_decoder:
        batch = batch._replace(targets={"forward": decoder.targets([CAPTIONS[n] for n in text_of])})
    module = TrainingModule(model.to(device), config, precision, terms or {}).to(dtype).prepare()
    share = batch.chunk(processes.rank, processes.count)
    share = share.map(lambda rows: rows.to(device))._replace(targets=share.targets)
    return Step(wrap(module, processes), config, processes), share


TEXT_TASKS = {
    "masked_tokens": "mlm",
    "next_sentence": "mlm",
    "sentence_order": "mlm",
    "next_token": "causal-lm",
    "text_label": "finetune-text",
}


def prepared_task(pairs, changes=None, device="cpu", wrap=Parallel, processes=ALONE, dtype=torch.float64):
    """The same for a text tower alone. Its rows have unequal numbers of targets."""
    settings = {"data.pairs": pairs, "train.batch_size": ROWS} | (changes or {})
    config = one_tower(TEXT_TASKS[pairs], None, "unused", settings).resolved()
    records = Records("stories", (document(text, [animal], str(n)) for n, (animal, text) in enumerate(stories(40))))
    model = starting_model(config, records.captions, records)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    collator, sampler = task_of(config).collator(model, True, {}), task_of(config).sampler(records, print)
    ((batch, _),) = Loader(sampler, collator, processes.share(ROWS), 0, 0).batches(range(1))
    module = TrainingModule(model.to(device, dtype), config).prepare()
    return Step(wrap(module, processes), config, processes), batch


def gradients(step):
    return {name: whole(p.grad).cpu().clone() for name, p in step.module.named_parameters() if p.requires_grad}


def eq_4(model, zx, zs, keys, both_ways=True):
    scores = F.normalize(model.head(zx)) @ F.normalize(model.head(zs)).T / model.log_temperature.exp()
    scores = scores.masked_fill((keys == keys.T) & ~torch.eye(ROWS, dtype=torch.bool), -torch.inf)
    ways = [F.cross_entropy(way, torch.arange(ROWS)) for way in [scores, scores.T][: 1 + both_ways]]
    return sum(ways) / len(ways) + 0.3 * (F.normalize(zx) - F.normalize(zs)).square().sum(dim=1).mean()


def plain_gradients(split):
    step, batch = prepared(EXACT)
    model = step.module.model
    zx, zs = model.represent("image", batch.x), model.represent("text", batch.s)
    eq_4(model, zx, zs, batch.keys, both_ways=split != "one way").backward()
    found = gradients(step)
    assert all(value.abs().max() > 1e-6 for name, value in found.items() if "key.bias" not in name)
    return found


def own_gradients():
    """The loss and the gradients with `own_terms`, from one forward pass and no help from the step."""
    terms = own_terms()
    step, batch = prepared(EXACT, terms=terms)
    model = step.module.model
    zx, zs = model.represent("image", batch.x), model.represent("text", batch.s)
    loss = eq_4(model, zx, zs, batch.keys) + 0.4 * terms["barlow"].loss(model.head(zx), model.head(zs))
    (loss := loss + 0.2 * terms["distance"].loss(zx, zs)).backward()
    found = gradients(step)
    assert [value.abs().max() > 1e-4 for name, value in found.items() if "term:" in name] == [True] * 3
    return loss.detach(), found


def state(step):
    """Every weight, running statistic and moment."""
    moments = {f"{i} {key}": v for i, entry in enumerate(step.optimizer.state.values()) for key, v in entry.items()}
    return {name: whole(value).cpu().clone() for name, value in (step.module.state_dict() | moments).items()}


def poison(step):
    """Makes the first convolution overflow, until the handle is removed."""
    first = next(m for m in step.module.modules() if isinstance(m, torch.nn.Conv2d))
    return first.register_forward_hook(lambda module, inputs, output: output * torch.inf)


if __name__ == "__main__":
    device, processes, _ = join_launch()
    launch = {"device": device, "wrap": Sharded if "sharded" in sys.argv[2:] else Parallel, "processes": processes}
    found = {}
    for name, changes in SPLITS.items():
        step, batch = prepared(EXACT | changes, **launch)
        step.backward(batch, 0)
        found[name] = gradients(step)
    for name, changes in OBJECTIVES.items():
        step, batch = prepared(EXACT | changes | {"train.micro_batch_size": 3}, **launch)
        found[name] = processes.sum(step.backward(batch, 0)["loss"]).cpu(), gradients(step)
    for pairs in TEXT_TASKS:
        step, batch = prepared_task(pairs, {"train.micro_batch_size": 2}, **launch)
        found[pairs] = processes.sum(step.backward(batch, 0)["loss"]).cpu(), gradients(step)
    for size in (None, 2):
        step, batch = prepared(EXACT | {"train.micro_batch_size": size}, **launch, terms=own_terms())
        found[f"own terms {size}"] = processes.sum(step.backward(batch, 0)["loss"]).cpu(), gradients(step)
    step, batch = prepared(EXACT | EXPERTS | {"train.micro_batch_size": 3}, torch.float32, **launch)
    found["experts"] = processes.sum(step.backward(batch, 0)["loss"]).cpu(), gradients(step)
    try:
        processes.on_main(Path("/no/such/file").read_text)
    except OSError as error:
        found["error"] = error.filename
    step, batch = prepared({}, **launch)
    step(batch, 0, 0.01, [])
    found["before"] = state(step)
    if not processes.is_main:
        poison(step)
    found["applied"], found["after"] = step(batch, 1, 0.01, []).applied, state(step)
    torch.save(found, f"{sys.argv[1]}/{processes.rank}.pt")
