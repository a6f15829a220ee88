"""A timm tower that was built for one image size, at another."""

import pytest
import timm
import torch
from published import shaken

import vtssl
from vtssl.network.towers.timm_model import TimmTower
from vtssl.settings.sections import Data, Image

TINY = {
    "vit_tiny_patch16_224": {"depth": 1, "embed_dim": 12},
    "swin_tiny_patch4_window7_224": {"depths": [2, 2], "num_heads": [1, 1], "embed_dim": 8},
}


def config(name, size, **image):
    return vtssl.Config(data=Data(image_size=size), image=Image(str(name), **image))


@pytest.mark.parametrize("name", TINY)
def test_an_export_and_a_runs_tower_take_another_size_as_timm_does(name, tmp_path):
    small = shaken(TimmTower.build(config(name, 32, pretrained=False, options=TINY[name])))
    small.export(tmp_path)
    theirs = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, img_size=64).eval()
    for tower in (TimmTower.build(config(tmp_path, 64)), small.restarted(config("run", 64))):
        restored = TimmTower.restore(tower.description, tmp_path)
        restored.load_state_dict(tower.state_dict())
        pixels = tower.other_example()
        for own in (tower, restored):
            torch.testing.assert_close(own.eval()(pixels), theirs(tower.normalize(pixels)), atol=1e-4, rtol=0)
