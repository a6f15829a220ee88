"""What makes a run faster leaves its losses and gradients as they were. The times are in benchmarks/."""

import io
import platform
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import PRETRAIN, started, steps_logged, wait_until
from PIL import Image
from stepping import CAPTIONS, EXACT, gradients, prepared, state
from support import python, settings_file, tiny
from text_models import ARCHITECTURES, BERT
from torch import nn
from torch._dynamo.testing import CompileCounter

import vtssl
from vtssl.data.images.decoding import HeldImage, MinimumSize, decode
from vtssl.network.towers.resize import Resize
from vtssl.network.towers.text import TextTower
from vtssl.runtime.allocator import TUNABLES
from vtssl.runtime.distributed import ALONE
from vtssl.runtime.kernels.onednn import SMALLEST_PRODUCT, OneDnnLinear
from vtssl.runtime.kernels.precision import choose_precision, gpu_kernels
from vtssl.runtime.kernels.unpadded import PACKABLE
from vtssl.settings.sections import Augment, Text
from vtssl.tasks.augmentation.augment import Augmentation
from vtssl.training.guards import DataStallMonitor


def output_and_gradients(module, compute):
    module.zero_grad()
    output = compute()
    (output * torch.linspace(-1, 2, output.numel()).view_as(output)).sum().backward()
    return output.detach(), {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("architecture", PACKABLE)
def test_packed_captions_give_transformers_own_padded_result(architecture):
    options = ARCHITECTURES["distilbert"] if architecture == "distilbert" else BERT | {"num_hidden_layers": 2}
    settings = Text(architecture, pretrained=False, vocabulary_size=400, options=options | {"initializer_range": 0.3})
    tower = TextTower.build(vtssl.Config(text=settings), CAPTIONS).double()
    tokens, rows = tower.tokenizer([*CAPTIONS, "", "star " * 40]), []
    last = [module for module in tower.modules() if isinstance(module, nn.LayerNorm)][-1]
    last.register_forward_hook(lambda module, inputs, output: rows.append(output.shape[:2].numel()))

    def padded():
        mask = tokens["attention_mask"][..., None]
        return (tower.backbone(**tokens).last_hidden_state * mask).sum(dim=1) / mask.sum(dim=1)

    packed = output_and_gradients(tower, lambda: tower(tokens))
    tower.backbone.set_attn_implementation("sdpa")
    torch.testing.assert_close(packed, output_and_gradients(tower, padded), rtol=0, atol=1e-9)
    assert rows[0] < tokens["attention_mask"].sum() + 16 < rows[1] / 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_the_other_matrix_kernel_gives_the_same_product_and_gradients(bias):
    torch.manual_seed(0)
    layer = OneDnnLinear(256, 384, bias)
    layer.x = nn.Parameter(torch.randn(3, 256, 70).transpose(1, 2))
    assert layer.x.numel() * layer.out_features >= SMALLEST_PRODUCT
    with torch.profiler.profile() as profile:
        found = output_and_gradients(layer, lambda: layer(layer.x))
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    expected = output_and_gradients(layer, lambda: nn.Linear.forward(layer, layer.x))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_channels_last_and_the_fused_optimiser_take_the_plain_steps():
    (fast, batch), (plain, _) = prepared({}), prepared({})
    backbone = plain.module.model.image_tower.backbone.to(memory_format=torch.contiguous_format)
    backbone.register_forward_pre_hook(lambda module, inputs: inputs[0].contiguous())
    assert fast.optimizer.defaults["fused"]
    assert not fast.module.model.image_tower.backbone.layer2[0].conv1.weight.is_contiguous()
    for group in plain.optimizer.param_groups:
        group["fused"] = False
    for number in range(3):
        assert fast(batch, number, 0.01, []).terms == pytest.approx(plain(batch, number, 0.01, []).terms, abs=1e-8)
    torch.testing.assert_close(state(fast), state(plain), rtol=0, atol=1e-7)


def test_bytes_normalised_in_the_tower_equal_floats_normalised_before():
    step, batch = prepared({})
    tower = step.module.model.image_tower
    floats = (batch.x.double() / 255 - tower.mean) / tower.std
    torch.testing.assert_close(*(output_and_gradients(tower, lambda x=x: tower(x)) for x in (batch.x, floats)))


@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_checkpointed_activations_are_computed_again_and_change_nothing(micro_batch_size):
    found, passes = [], []
    for again in (False, True):
        changes = {"train.checkpoint_activations": again, "train.micro_batch_size": micro_batch_size}
        step, batch = prepared(changes | {"text.dropout": 0.3, "image.options.drop_path_rate": 0.3})
        model = step.module.model
        for layer in (model.image_tower.backbone.layer2[0].bn1, model.text_tower.backbone.encoder.layer[0].attention):
            layer.register_forward_hook(lambda *_, again=again: passes.append(again))
        found.append((step.backward(batch, 0), gradients(step), state(step)))
    torch.testing.assert_close(*found, rtol=0, atol=1e-9)
    assert passes.count(True) - passes.count(False) == 2 * (3 if micro_batch_size else 1)


@pytest.mark.slow
def test_compiled_towers_give_the_same_gradient_and_compile_once_for_any_length(monkeypatch):
    # Tracing is what depends on our code. Inductor would add minutes, and needs a C++ compiler.
    counter, real = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=counter, **options))
    (compiled, batch), (plain, _) = prepared(EXACT | {"train.compile": True}), prepared(EXACT)
    graphs = []
    for words in (0, 3, 8, 21):
        batch = batch._replace(s=plain.module.model.tokenize([text + " star" * words for text in CAPTIONS]))
        torch.testing.assert_close(
            *((s.backward(batch, 0), gradients(s)) for s in (compiled, plain)), rtol=0, atol=1e-9
        )
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] >= 2


def test_reduced_decoding_keeps_enough_pixels_and_nearly_the_same_crop():
    noise = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((800, 600), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=95)
    image, crops = HeldImage("a", "a", file.getvalue()), []
    sizes = [decode(image, minimum).size for minimum in (None, MinimumSize(101**2, 100), MinimumSize(101**2, 151))]
    assert sizes == [(800, 600), (200, 150), (400, 300)]
    for reduced in (False, True):
        torch.manual_seed(0)
        crops.append(Augmentation(Augment(), Resize(64, "bicubic"), reduced)(image).float())
    assert 0 < (crops[0] - crops[1]).abs().mean() < 3


@pytest.mark.parametrize(("waited", "warnings"), [(0.4, 0), (0.6, 1)])
def test_a_run_that_mostly_waits_for_data_says_so_once(waited, warnings, caplog):
    stalls = DataStallMonitor(2, ALONE)
    stalls.note(100, 101)  # The workers start.
    for _ in range(100):
        stalls.note(waited, 1)
    assert caplog.text.count("60% of the time goes to waiting for data. Raise data.workers (now 2)") == warnings
    assert len(caplog.records) == warnings


def test_tf32_is_refused_where_there_is_none():
    with pytest.raises(vtssl.Error, match="tf32, which this device does not have"):
        choose_precision("tf32", torch.device("cpu"))


@pytest.mark.parametrize("choice", ["fp32_precision = 'tf32'", "cuda.matmul.allow_tf32 = True"])
def test_a_callers_choice_of_tf32_is_suspended_and_comes_back(choice):
    done = python(
        "-c",
        f"""import torch; from vtssl.runtime.kernels.precision import gpu_kernels
torch.backends.{choice}
with gpu_kernels("fp32"): print(torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32)
print(torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)""",
    )
    assert done.stdout.split() == ["False", "False", "tf32", "tf32"], done.stderr


def test_cudnns_attention_is_off_only_while_a_tower_runs():
    with gpu_kernels("bf16"):
        assert (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()) == (False, True)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.slow
def test_the_command_sets_its_allocator_and_the_library_does_not(scenes, tmp_path, monkeypatch):
    for name in ("GLIBC_TUNABLES", "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)
    config = tiny(scenes, tmp_path / "run", {"train.steps": 10_000})
    with started(sys.executable, PRETRAIN, "--config", settings_file(config, tmp_path / "t.yaml")) as process:
        wait_until(lambda: steps_logged(tmp_path / "run"), process)
        # Some versions of glibc cut the variable up where it lies.
        assert TUNABLES in Path(f"/proc/{process.pid}/environ").read_text().replace("\0", ":")
    done = python("-c", "import os, vtssl.cli; vtssl.cli.main(['pretrain', '--sed=1']); print(*os.environ)")
    assert "PATH" in done.stdout and "GLIBC_TUNABLES" not in done.stdout
