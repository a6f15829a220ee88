import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import tiny
from torch.nn.functional import cross_entropy, normalize, softplus

from vtssl.network.starting import starting_model
from vtssl.objectives import cpc, forward_predictive, inverse_predictive, js, tiles
from vtssl.objectives.contrastive import BOUNDS, Negatives, cpc_sum
from vtssl.tasks.batch import Batch
from vtssl.training.module import TrainingModule
from vtssl.training.parallel import Parallel
from vtssl.training.step import Step


def equation_1(zx, zs, temperature, is_candidate=lambda i, j: True):
    n = len(zx)
    chances = [
        (zx[i] @ zs[i] / temperature).exp()
        / sum((zx[i] @ zs[j] / temperature).exp() for j in range(n) if is_candidate(i, j))
        for i in range(n)
    ]
    return -sum(chance.log() for chance in chances) / n


def equation_3(zx, zs):
    return sum(((x - s) ** 2).sum() for x, s in zip(zx, zs, strict=True)) / len(zx)


def pair(rows, width=5):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(rows, width, dtype=torch.float64, generator=generator).requires_grad_() for _ in "xs"]


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in (ours, theirs)), rtol=0, atol=1e-11)


@given(rows=st.integers(1, 9), tile=st.integers(1, 10), symmetric=st.booleans())
def test_cpc_is_equation_1_for_any_tile(rows, tile, symmetric):
    zx, zs = pair(rows)
    temperature = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    expected = equation_1(zx, zs, temperature)
    if symmetric:
        expected = (expected + equation_1(zs, zx, temperature)) / 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE", tile)
        assert_same_with_gradients(cpc(zx, zs, temperature, symmetric), expected, [zx, zs, temperature])


@given(keys=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2)), min_size=1, max_size=8), tile=st.integers(1, 9))
def test_pairs_that_share_a_key_are_not_each_others_negatives(keys, tile):
    def is_candidate(i, j):
        return i == j or (keys[i][0] != keys[j][0] and keys[i][1] != keys[j][1])

    zx, zs = pair(len(keys))
    expected = (equation_1(zx, zs, 1, is_candidate) + equation_1(zs, zx, 1, is_candidate)) / 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE", tile)
        ours = cpc_sum(zx, zs, Negatives(len(keys), True, keys=torch.tensor(keys))) / len(keys)
        assert_same_with_gradients(ours, expected, [zx, zs])


def by_anchor(zx, zs, keys, symmetric, both_views):
    """For each anchor: its true score, and its scores with the other side's negatives and with its own side's."""
    for mine, others in [(zx, zs), (zs, zx)][: 1 + symmetric]:
        for i in range(len(zx)):
            rest = [j for j in range(len(zx)) if keys[j] != keys[i]]
            yield mine[i] @ others[i], torch.cat([side[rest] @ mine[i] for side in [others, mine][: 1 + both_views]])


TRANSCRIBED = {
    "cpc": lambda true, false: -(true.exp() / (true.exp() + false.exp().sum())).log(),
    "js": lambda true, false: (1 + (-true).exp()).log() + (1 + false.exp()).log().sum() / max(1, len(false)),
    "sigmoid": lambda true, false: -true.sigmoid().log() - (-false).sigmoid().log().sum(),
}


@pytest.mark.parametrize("bound", BOUNDS)
@given(
    keys=st.lists(st.integers(0, 5), min_size=1, max_size=8),
    tile=st.integers(1, 9),
    symmetric=st.booleans(),
    both_views=st.booleans(),
)
def test_each_bound_is_its_definition_with_any_negatives(bound, keys, tile, symmetric, both_views):
    zx, zs = pair(len(keys))
    both_views &= bound != "sigmoid"  # The settings refuse the two together.
    expected = torch.stack([TRANSCRIBED[bound](*row) for row in by_anchor(zx, zs, keys, symmetric, both_views)]).mean()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "CPU_TILE", tile)
        ours = BOUNDS[bound](zx, zs, Negatives(len(keys), symmetric, both_views, torch.tensor(keys)[:, None]))
        assert_same_with_gradients(ours / len(keys), expected, [zx, zs])


def test_the_public_nt_xent_and_js_are_the_usual_formulas():
    zx, zs = pair(6)
    z, own = torch.cat([zx, zs]), torch.eye(12, dtype=torch.bool)
    nt_xent = cross_entropy((z @ z.T / 0.5).masked_fill(own, -torch.inf), torch.arange(12).roll(6))
    assert_same_with_gradients(cpc(zx, zs, 0.5, both_views=True), nt_xent, [zx, zs])
    scores = zx @ zs.T / 2
    expected = softplus(-scores.diagonal()).mean() + softplus(scores[~own[:6, :6]]).mean()
    assert_same_with_gradients(js(zx, zs, 2), expected, [zx, zs])


@pytest.mark.parametrize("kind", ["mse", "bce", "revbce"])
def test_forward_predictive_is_equation_2(kind):
    r, s = pair(4, 12)[0], torch.linspace(0, 1, 48, dtype=torch.float64).view(4, 12)
    q, clamped = r.sigmoid(), s.clamp(1e-4, 1 - 1e-4)
    pixels = {
        "mse": (r - s) ** 2,
        "bce": -s * q.log() - (1 - s) * (1 - q).log(),
        "revbce": -q * clamped.log() - (1 - q) * (1 - clamped).log(),
    }
    ours = forward_predictive(r.view(4, 3, 2, 2), s.view(4, 3, 2, 2), kind)
    assert_same_with_gradients(ours, pixels[kind].sum(dim=1).mean(), [r])


def test_inverse_predictive_is_equation_3():
    zx, zs = pair(7)
    assert_same_with_gradients(inverse_predictive(zx, zs), equation_3(zx, zs), [zx, zs])


def test_rows_that_cannot_be_told_apart_cost_log_n():
    assert cpc(torch.ones(8, 3), torch.ones(8, 3)).item() == pytest.approx(math.log(8), abs=1e-5)


@pytest.mark.parametrize("loss", [cpc, js, inverse_predictive, forward_predictive])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_losses_work_in_float32_whatever_they_are_given(loss, dtype):
    zx, zs = (300 * z.detach().to(dtype) for z in pair(6))
    with torch.autocast("cpu", dtype):
        value = loss(zx, zs)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(loss(zx.double(), zs.double()).item(), rel=1e-5)


@pytest.mark.parametrize("loss", [cpc, js, inverse_predictive])
def test_rows_that_do_not_pair_up_are_refused(loss):
    with pytest.raises(ValueError, match=r"\(4, 3\) and \(1, 3\)"):
        loss(torch.ones(4, 3), torch.ones(1, 3))


@pytest.mark.parametrize(
    "objective",
    [
        {"inverse": 0.3},
        {"contrastive": 2, "inverse": 0.05, "inverse_on": "projections", "inverse_normalize": False},
        {"inverse": 0.1, "negatives": "one_way", "normalize": False, "temperature": 2, "learn_temperature": False},
    ],
)
def test_the_step_descends_equation_4(objective):
    config = tiny(None, "unused", {"objective": objective, "train.batch_size": 4}).resolved()
    texts = ["a red star", "a ring", "two bars", "the blue cross"]
    model = starting_model(config, texts).double()
    batch = Batch(torch.randn(4, 3, 32, 32, dtype=torch.float64), model.tokenize(texts), torch.arange(4)[:, None])
    module = TrainingModule(model, config).prepare()
    loss = Step(Parallel(module), config).backward(batch, step=0)["loss"]

    settings = config.objective
    zx, zs = model.image_tower(batch.x), model.text_map(model.text_tower(batch.s))
    gx, gs = model.head(zx), model.head(zs)
    scored = (normalize(gx), normalize(gs)) if settings.normalize else (gx, gs)
    ways = [scored, scored[::-1]] if settings.negatives == "both_ways" else [scored]
    l_cl = sum(equation_1(*way, model.log_temperature.exp()) for way in ways) / len(ways)
    compared = (zx, zs) if settings.inverse_on == "features" else (gx, gs)
    l_ip = equation_3(*(map(normalize, compared) if settings.inverse_normalize else compared))
    expected = settings.contrastive * l_cl + settings.inverse * l_ip

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert model.log_temperature.requires_grad == settings.learn_temperature
    torch.testing.assert_close(loss, expected, rtol=0, atol=1e-11)
    torch.testing.assert_close([p.grad for p in trained], torch.autograd.grad(expected, trained), rtol=0, atol=1e-10)
