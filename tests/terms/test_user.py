"""A user's terms in the step. tests/training/test_step.py has them in two processes."""

import pytest
import torch
from own_terms import own_terms
from stepping import EXACT, gradients, own_gradients, prepared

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
