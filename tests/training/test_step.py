import math

import pytest
import torch
from launching import run_ranks
from stepping import (
    EXACT,
    EXPERTS,
    OBJECTIVES,
    ROWS,
    SPLITS,
    TEXT_TASKS,
    eq_4,
    gradients,
    own_gradients,
    plain_gradients,
    poison,
    prepared,
    prepared_task,
    state,
)
from support import ROOT, column, tiny

import vtssl
from vtssl.runtime.kernels.precision import choose_precision
from vtssl.seeds import stable_hash
from vtssl.training.module import TrainingModule


@pytest.fixture(scope="module", params=[(2, "whole"), (2, "sharded"), (3, "sharded")], ids="{0[0]} {0[1]}".format)
def several(request, tmp_path_factory):
    """What each of several processes has found."""
    (count, kind), out = request.param, tmp_path_factory.mktemp("ranks")
    run_ranks(count, ROOT / "tests/helpers/stepping.py", out, kind)
    return [torch.load(out / f"{rank}.pt") for rank in range(count)]


@pytest.mark.parametrize("split", SPLITS)
def test_the_gradient_is_the_whole_batchs_however_it_is_split(split, several):
    step, batch = prepared(EXACT | SPLITS[split])
    step.backward(batch, 0)
    expected = plain_gradients(split)
    for found in (gradients(step), *(rank[split] for rank in several)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("pairs", TEXT_TASKS)
def test_a_task_is_the_same_in_processes_with_unequal_numbers_of_targets(pairs, several):
    step, batch = prepared_task(pairs)
    expected = step.backward(batch, 0)["loss"], gradients(step)
    for rank in several:
        torch.testing.assert_close(rank[pairs], expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_is_the_same_in_micro_batches_and_processes(name, several):
    whole, split = (prepared(EXACT | OBJECTIVES[name] | {"train.micro_batch_size": size}) for size in (None, 2))
    expected, chunked = ((step.backward(batch, 0)["loss"], gradients(step)) for step, batch in (whole, split))
    first = "model.caption_decoder." if "frozen" in name else "model.image_tower."
    stem = next(found for key, found in expected[1].items() if key.startswith(first) and "lora_A" not in key)
    assert stem.abs().max() > 1e-6
    for found in (chunked, *(rank[name] for rank in several)):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_users_terms_have_the_same_gradient_in_several_processes(micro_batch_size, several):
    for rank in several:
        torch.testing.assert_close(rank[f"own terms {micro_batch_size}"], own_gradients(), rtol=0, atol=1e-9)


def test_experts_train_whichever_of_them_a_process_happens_to_use(several):
    step, batch = prepared(EXACT | EXPERTS, torch.float32)  # Its router and its norms compute in that.
    expected = step.backward(batch, 0)["loss"], gradients(step)
    experts = [bool(value.any()) for name, value in expected[1].items() if ".experts." in name]
    assert (len(experts), set(experts)) == (64, {True, False})
    for rank in several:
        torch.testing.assert_close(rank["experts"], expected, rtol=1e-4, atol=1e-5)


def test_any_error_on_the_main_process_reaches_the_others(several):
    assert [rank["error"] for rank in several] == ["/no/such/file"] * len(several)


def test_the_decoder_draws_s_from_z_x():
    step, batch = prepared(EXACT | OBJECTIVES["mse alone"])
    model = step.module.model
    expected = (model.decoder(model.image_tower(batch.x)) - batch.s.double() / 255).square().sum() / ROWS
    torch.testing.assert_close(step.backward(batch, 0), {"loss": 0.01 * expected, "forward": expected})


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize("narrow", ["bf16", "fp16"])
@pytest.mark.slow
def test_every_objective_stays_near_fp32_in_half_precision(name, narrow):
    steps = (prepared(EXACT | OBJECTIVES[name], torch.float32, precision) for precision in ("fp32", narrow))
    full, half = (step(batch, 0, 0.01, []) for step, batch in steps)
    assert half.terms != full.terms
    assert half.terms == pytest.approx(full.terms, rel=0.05)


def test_lars_takes_its_published_steps():
    step, batch = prepared(EXACT | {"train.optimizer": "lars", "train.clip_norm": None, "train.weight_decay": 0.1})
    expected, velocities = {}, {}
    for number in range(2):
        step.backward(batch, number)
        for name, gradient in gradients(step).items():
            weight = step.module.get_parameter(name).detach()
            if weight.ndim >= 2:
                trust = 0.001 * weight.norm() / (gradient.norm() + 0.1 * weight.norm())
                gradient = trust * (gradient + 0.1 * weight)
            velocities[name] = 0.9 * velocities.get(name, 0) + gradient
            expected[name] = weight - 0.01 * velocities[name]
        step.optimizer.zero_grad()
        step(batch, number, 0.01, [])
    torch.testing.assert_close({name: state(step)[name] for name in expected}, expected, rtol=0, atol=1e-10)


def test_with_dropout_and_batch_norm_caching_equals_a_chunked_forward_with_one_loss():
    changes = {"text.dropout": 0.3, "image.options.drop_rate": 0.2, "train.micro_batch_size": 4}
    (cached, batch), (plain, _) = prepared(changes), prepared(changes)
    loss = cached.backward(batch, step=5)["loss"]
    model, sides = plain.module.model, []
    for index in range(3):
        torch.manual_seed(stable_hash(0, "dropout", 5, 0, index))
        x, s, *_ = batch.chunk(index, 3)
        zs = model.represent("text", s)
        sides.append((model.represent("image", x), zs))
    expected = eq_4(model, *map(torch.cat, zip(*sides, strict=True)), batch.keys)
    expected.backward()
    found = (loss, gradients(cached), state(cached))
    torch.testing.assert_close(found, (expected, gradients(plain), state(plain)), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("changes", "passes"),
    [
        ({}, [11]),
        ({"train.micro_batch_size": 6}, [6, 5, 6]),
        ({"train.micro_batch_size": 6, "objective.contrastive": 0}, [5, 6]),
    ],
)
def test_a_chunk_is_encoded_twice_only_where_a_joint_term_needs_it(changes, passes):
    step, batch = prepared(changes)
    seen = []
    step.module.model.image_tower.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    step.backward(batch, 0)
    assert seen == passes


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_a_step_that_is_not_finite_changes_nothing(precision, micro_batch_size):
    step, batch = prepared({"train.micro_batch_size": micro_batch_size}, torch.float32, precision)
    assert any(step(batch, number, 0.01, []).applied for number in range(20))
    before, hook = state(step), poison(step)
    assert not step(batch, 20, 0.01, []).applied
    torch.testing.assert_close(state(step), before, rtol=0, atol=0)
    hook.remove()
    assert any(step(batch, number, 0.01, []).applied for number in range(21, 25))


def test_an_overflow_on_one_process_changes_nothing_on_any(several):
    for rank in several:
        assert not rank["applied"]
        torch.testing.assert_close(rank["after"], rank["before"], rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_runs_the_towers_in_it_and_stays_near_fp32(precision, dtype):
    outcomes, seen = {}, set()
    for name in ("fp32", precision):
        step, batch = prepared(EXACT | {"train.micro_batch_size": 4}, torch.float32, name)
        step.module.model.text_map.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
        outcomes[name] = next(o for o in (step(batch, n, 0.01, []) for n in range(20)) if o.applied)
    assert seen == {torch.float32, dtype}
    assert outcomes[precision].terms == pytest.approx(outcomes["fp32"].terms, rel=0.02)
    assert outcomes[precision].gradient_norm == pytest.approx(outcomes["fp32"].gradient_norm, rel=0.1)


def test_the_update_sees_a_clipped_gradient():
    step, batch = prepared({"train.clip_norm": 0.01})
    assert step(batch, 0, 0.01, []).gradient_norm > 0.1
    first_moments = [entry["exp_avg"] for entry in step.optimizer.state.values()]
    assert torch.nn.utils.get_total_norm(first_moments).item() == pytest.approx(0.1 * 0.01, rel=1e-4)


def test_a_precision_that_the_launcher_asks_for_is_used_or_refused(monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert choose_precision("auto", torch.device("cpu")) == "fp16"
    assert "emulate fp16" in caplog.text
    with pytest.raises(vtssl.Error, match="Accelerate is set to fp16"):
        choose_precision("bf16", torch.device("cpu"))


def test_several_skipped_steps_in_a_row_stop_the_run_with_the_reason(scenes, tmp_path):
    with pytest.raises(vtssl.Error, match=r"not finite, and 8 steps in a row.*Lower train\.lr"):
        vtssl.pretrain(tiny(scenes, tmp_path, {"train.lr": 1e30, "train.steps": 40}))
    assert column(tmp_path, "skipped")[-7:] == [True] * 7
    assert math.isfinite(column(tmp_path, "loss")[0])


def test_running_out_of_memory_names_the_key_to_lower(scenes, tmp_path, monkeypatch):
    forward = TrainingModule.forward
    # More than any address space, so that the allocator itself refuses.
    monkeypatch.setattr(
        TrainingModule, "forward", lambda self, *c: torch.empty(2**60) if self.training else forward(self, *c)
    )
    with pytest.raises(vtssl.Error, match=r"Lower train\.micro_batch_size, to 8"):
        vtssl.pretrain(tiny(scenes, tmp_path))
