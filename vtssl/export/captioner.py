"""A run's image tower and caption decoder, each as a folder that its own library loads."""

from pathlib import Path

import safetensors.torch

from vtssl.network.model import Model
from vtssl.network.towers.networks import quiet


def save_as_captioner(model: Model, folder: Path) -> None:
    decoder = model.needed_caption_decoder()
    (folder / "image").mkdir()
    model.needed_image_tower().export(folder / "image")
    with quiet():
        decoder.network.save_pretrained(folder / "decoder")
        decoder.targets.tokenizer.save_pretrained(folder / "decoder")
    safetensors.torch.save_file(decoder.image_map.state_dict(), folder / "image_map.safetensors")
