"""Images that are far longer than they are wide."""

import resource
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from vtssl.network.towers.resize import Resize
from vtssl.settings.sections import Augment
from vtssl.tasks.augmentation.augment import Augmentation


@contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.parametrize("size", [(20_000, 1), (1, 20_000), (1, 3_000_000), (20_000_001, 1)])
@pytest.mark.parametrize("resizer", ["pillow", "transformers"])
@pytest.mark.parametrize("crop", [None, 0.875])
def test_a_thin_image_is_resized_and_cropped_in_little_memory(size, resizer, crop):
    image, resize = Image.new("RGB", size, (200, 60, 40)), Resize(224, "bicubic", crop, resizer)
    torch.manual_seed(0)
    with little_memory():
        found = [resize(image), *(Augmentation(Augment(min_crop=least), resize)(image) for least in (0.5, 1))]
    for pixels in found:
        assert pixels.shape == (3, 224, 224)
        assert (pixels.permute(1, 2, 0) - torch.tensor([200, 60, 40])).abs().max() <= 1


@pytest.mark.parametrize(("shape", "most"), [((30, 50), 0), ((400, 5), 0), ((5, 900), 1), ((9000, 40), 1)])
def test_the_centre_is_what_torchvision_crops(shape, most):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    expected = v2.Compose([v2.Resize(32, v2.InterpolationMode.BICUBIC), v2.CenterCrop(28), v2.PILToTensor()])(image)
    assert (Resize(28, "bicubic", 0.875)(image).int() - expected).abs().max() <= most
