"""The loss and gradients of a SigLIP on one batch, in float64. As a script, it saves what each process found."""

import sys

import torch
import transformers

import vtssl
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.launch import join_launch
from vtssl.tasks.batch import Batch
from vtssl.training.module import TrainingModule
from vtssl.training.parallel import Parallel
from vtssl.training.step import Step

TEXTS = [f"a {'big ' * row}star" for row in range(7)]
PIXELS = torch.randint(256, (7, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
_THEIR_NAMES = {
    "image_tower.backbone": "vision_model",
    "text_tower.backbone": "text_model",
    "text_head": "text_model.head",
}


def ours(folder, micro_batch_size, processes=ALONE):
    settings = {"objective.bound": "sigmoid", "objective.inverse": 0, "train.micro_batch_size": micro_batch_size}
    config, model = vtssl.Config.load("coco", settings | {"train.batch_size": 7}), vtssl.load(folder)
    module, share = TrainingModule(model, config).double().prepare(), processes.share(7)
    batch = Batch(PIXELS, model.tokenize(TEXTS), torch.arange(7)[:, None]).map(lambda t: t[share.start : share.stop])
    found = {"loss": processes.sum(Step(Parallel(module, processes), config, processes).backward(batch, 0)["loss"])}
    for name, weight in model.named_parameters():
        for own, their in _THEIR_NAMES.items():
            name = name.replace(own, their)
        found[name] = weight.grad.clone()
    found["logit_scale"] = -found.pop("log_temperature")
    return {name: value.flatten() for name, value in found.items()}


def theirs(folder):
    network = transformers.AutoModel.from_pretrained(folder).double()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding="max_length", return_tensors="pt").input_ids
    loss = network(input_ids=ids, pixel_values=PIXELS.double() / 127.5 - 1, return_loss=True).loss
    loss.backward()
    return {"loss": loss.detach().flatten()} | {
        name: weight.grad.flatten() for name, weight in network.named_parameters()
    }


if __name__ == "__main__":
    processes = join_launch().processes
    torch.save(ours(sys.argv[1], 2, processes), f"{sys.argv[2]}/{processes.rank}.pt")
