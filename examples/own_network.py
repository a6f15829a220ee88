"""Calls a vtssl model inside a network of your own: python examples/own_network.py DATA [SETTINGS]

DATA is a folder of images with a metadata.jsonl, whose lines have a file_name and a list of captions as text.
SETTINGS is a preset or a YAML file. After pretraining, a plain PyTorch loop learns whether a caption fits an image.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import vtssl


class Matcher(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.judge = model, nn.LazyLinear(1)

    def forward(self, pixels, tokens):
        """A logit for each pair, and one for each image with the caption of the next."""
        output = self.model(pixels, tokens)
        images, texts = output.image_embeddings, output.text_embeddings
        return self.judge(torch.cat([images * texts, images * texts.roll(1, dims=0)]))[:, 0]


def collate(transform, tokenizer, rows):
    paths, captions = zip(*rows, strict=True)
    return torch.stack([transform(path) for path in paths]), tokenizer(captions)


if __name__ == "__main__":
    folder, changes = Path(sys.argv[1]), {"data.train": sys.argv[1], "out": "runs/own-network"}
    model = vtssl.load(vtssl.pretrain(vtssl.Config.load(sys.argv[2] if sys.argv[2:] else "adapt-small", changes)))
    lines = map(json.loads, (folder / "metadata.jsonl").read_bytes().splitlines())
    rows = [(folder / line["file_name"], caption) for line in lines for caption in line["text"]]

    # The transform and the tokenizer hold no weights, so a worker that gets them pickled stays small.
    collating = partial(collate, model.transform, model.tokenizer)
    loader = DataLoader(rows, batch_size=16, shuffle=True, drop_last=True, num_workers=1, collate_fn=collating)
    matcher = Matcher(model)
    matcher(*next(iter(loader)))  # Gives the lazy layer its size.
    groups = [{"params": model.parameters(), "lr": 1e-5}, {"params": matcher.judge.parameters(), "lr": 0.1}]
    optimizer, truth, losses = torch.optim.AdamW(groups), torch.tensor([1.0, 0.0]).repeat_interleave(16), []
    for pixels, tokens in loader:
        loss = nn.functional.binary_cross_entropy_with_logits(matcher(pixels, tokens), truth)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"In one epoch, the matcher's loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
