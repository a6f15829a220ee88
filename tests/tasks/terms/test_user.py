"""A user's terms in the step. tests/training/test_step.py has them in two processes."""

import math
from functools import partial

import pytest
import torch
from own_terms import own_terms
from stepping import EXACT, ROWS, gradients, own_gradients, poison, prepared
from torch import nn

import vtssl


@pytest.mark.parametrize("micro_batch_size", [None, 2, 4])
def test_terms_with_parameters_have_the_gradient_of_the_whole_batch(micro_batch_size):
    step, batch = prepared(EXACT | {"train.micro_batch_size": micro_batch_size}, terms=own_terms())
    found = step.backward(batch, 0)["loss"], gradients(step)
    torch.testing.assert_close(found, own_gradients(), rtol=0, atol=1e-9)


def test_a_joint_loss_is_called_once_with_every_row_and_the_other_once_with_each():
    seen = {True: [], False: []}
    terms = {
        str(joint): vtssl.Term(lambda x, s, rows=rows: rows.append(len(x)) or (x * s).mean(), joint=joint)
        for joint, rows in seen.items()
    }
    step, batch = prepared({"train.micro_batch_size": 4}, terms=terms)
    seen[False].clear()  # It has been tried on two example rows.
    step.backward(batch, 0)
    assert seen == {True: [11], False: [3, 4, 4]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": torch.nn.MSELoss}, r"an instance such as Loss\(\)"),
        ({"weight": "1"}, "must be a finite number"),
        ({"on": "feature"}, "Did you mean features?"),
        ({"wieght": 1}, "Term has no argument 'wieght'. Did you mean weight?"),
    ],
)
def test_a_mistaken_term_is_explained(arguments, message):
    with pytest.raises(vtssl.Error, match=message):
        vtssl.Term(**{"loss": torch.nn.MSELoss()} | arguments)


def spread(x, s):
    """Its gradient is not finite, since each row is at distance 0 from itself."""
    return ((x[:, None] - x[None]) ** 2).sum(-1).sqrt().mean()


@pytest.mark.parametrize("inverse", [0, 0.3])
@pytest.mark.parametrize("joint", [False, True])
def test_a_term_of_weight_0_changes_no_bit_of_a_step(joint, inverse):
    changes, held = {"train.micro_batch_size": 4, "objective.inverse": inverse}, Distilling()
    before = held.student.weight.double().clone()
    losses = {"spread": spread, "nan": lambda x, s: x.sum() * math.nan, "held": held}
    plain, batch = prepared(changes)
    step, _ = prepared(changes, terms={name: vtssl.Term(loss, 0, joint) for name, loss in losses.items()})
    expected, found = plain(batch, 0, 0.01, []), step(batch, 0, 0.01, [])
    assert (found.applied, found.terms["loss"], found.terms["spread"] > 0) == (True, expected.terms["loss"], True)
    torch.testing.assert_close(step.module.model.state_dict(), plain.module.model.state_dict(), rtol=0, atol=0)
    assert torch.equal(held.student.weight, before)
    poison(step)
    assert "nan" not in step(batch, 1, 0.01, []).bad_terms


class Distilling(nn.Module):
    def __init__(self, student=None):
        super().__init__()
        self.student = student or nn.Linear(8, 8)
        self.teacher = nn.BatchNorm1d(8).eval().requires_grad_(False)
        self.modes = []

    def forward(self, x, s, power=2):
        self.modes.append((self.student.training, self.teacher.training))
        return (self.student(x) - self.teacher(s)).abs().pow(power).mean()


def through(x, s, module):
    return module(x, s)


WRAPPED = {
    "Distilling(power=3)": lambda module: partial(module, power=3),
    "Distilling.forward": lambda module: module.forward,
    "Distilling.forward(power=1)": lambda module: partial(module.forward, power=1),
    "through(module=Distilling)": lambda module: partial(through, module=module),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_module_behind_a_partial_or_a_method_trains_and_is_named(name):
    term = vtssl.Term(WRAPPED[name](module := Distilling()))
    step, batch = prepared({}, dtype=torch.float32, terms={"mine": term})
    before = module.student.bias.clone()
    step(batch, 0, 0.01, [])
    assert (torch.equal(module.student.bias, before), term.describe()["loss"]) == (False, name)


def test_a_loss_keeps_the_modes_that_it_was_given_even_after_an_error():
    step, batch = prepared({}, terms={"mine": vtssl.Term(loss := Distilling(), joint=True)})
    step(batch, 0, 0.01, [])
    step.measure(batch, ROWS)
    step(batch, 1, 0.01, [])
    assert loss.modes == [(True, False), (False, False), (True, False)]
    with pytest.raises(RuntimeError, match="shapes"):
        prepared({}, terms={"mine": vtssl.Term(loss, on="features")})
    assert (loss.student.training, loss.teacher.training) == (True, False)


def test_a_lazy_layer_of_a_joint_term_trains_and_one_that_is_not_called_is_explained():
    step, batch = prepared({}, terms={"mine": vtssl.Term(loss := Distilling(nn.LazyLinear(8)), joint=True)})
    before = loss.student.bias.clone()
    step(batch, 0, 0.01, [])
    assert not torch.equal(loss.student.bias, before)
    loss.spare = nn.LazyLinear(8)
    with pytest.raises(vtssl.Error, match="mine has a lazy layer"):
        prepared({}, terms={"mine": vtssl.Term(loss, joint=True)})
