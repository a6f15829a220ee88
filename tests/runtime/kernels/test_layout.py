import pytest
import torch
from support import tiny
from torch import nn

from vtssl.network.starting import starting_model
from vtssl.runtime.kernels.layout import image_layout


def test_apples_gpu_alone_gets_the_contiguous_layout():
    layouts = [image_layout(torch.device(kind)) for kind in ("mps", "cuda", "cpu")]
    assert layouts == [torch.contiguous_format, torch.channels_last, torch.channels_last]


@pytest.mark.parametrize("like_apples", [True, False])
def test_batch_norm_sees_the_layout_of_the_device_that_a_model_moved_to(like_apples, monkeypatch):
    model, contiguous = starting_model(tiny(None, "x", {"data.pairs": "two_views", "objective.forward": 1})), []
    monkeypatch.setattr("vtssl.runtime.kernels.layout.CONTIGUOUS_ON", ("cpu",) if like_apples else ())
    for module in model.to("cpu").modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda _, args: contiguous.append(args[0].is_contiguous()))
    model.decoder(model.image_tower(model.image_tower.other_example()))
    assert (all(contiguous), contiguous[0], contiguous[-1]) == (like_apples,) * 3
