import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import vtssl
from vtssl.information import conditional_entropy, mutual_information
from vtssl.information.collapse import Extent


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def gaussians(rows, dimensions, nats):
    x, noise = normal(2, rows, dimensions)
    left = math.exp(-2 * nats / dimensions)
    return x, math.sqrt(1 - left) * x + math.sqrt(left) * noise


@pytest.mark.parametrize("nats", [0.5, 1, 2])
@pytest.mark.slow
def test_the_default_finds_the_information_of_gaussians(nats):
    found = mutual_information(*gaussians(10_000, 5, nats))
    assert found.nats == pytest.approx(nats, rel=0.15, abs=0.1)
    assert found.low < found.nats < found.high < found.low + 0.2
    assert (found.bound, found.near_ceiling, found.scored_rows) == ("neither", False, 2000)


def test_cubes_scales_and_types_change_nothing():
    x, y = gaussians(500, 2, 1)
    expected = mutual_information(x, y)
    assert expected.nats > 0.6
    assert mutual_information(torch.tensor(x**3 * [1e-30, 1e30], requires_grad=True), np.exp(y).tolist()) == expected
    assert mutual_information(np.c_[x, np.ones(500)], y).nats == pytest.approx(expected.nats, abs=0.1)


def test_a_dependence_without_correlation_is_found():
    x, noise = normal(2, 4000)
    y = np.abs(x) + 0.2 * noise
    # |x| plus Gaussian noise is skew-normal.
    truth = stats.skewnorm(5, scale=math.hypot(1, 0.2)).entropy() - stats.norm(scale=0.2).entropy()
    assert mutual_information(x, y, "infonce").nats == pytest.approx(truth, abs=0.12)


@pytest.mark.parametrize("estimator", ["smile", "infonce", "classifier"])
@pytest.mark.parametrize(("rows", "columns"), [(2000, 512), (1000, 1)])
def test_memorising_does_not_pass_for_information(estimator, rows, columns):
    x, y = normal(2, rows, columns)
    assert mutual_information(x, y[:, 0] > 0 if estimator == "classifier" else y, estimator).nats < 0.05


def test_a_few_wide_rows_show_what_they_share():
    shared = normal(300, 4)
    x, y = (shared @ normal(4, 1000, seed=side) + normal(300, 1000, seed=side + 2) for side in (1, 2))
    assert mutual_information(x, y, "infonce").nats > 2.5
    assert conditional_entropy(x, y).unexplained < 0.3


def test_infonce_stops_at_its_ceiling_and_says_so():
    x = normal(500, 4)
    found = mutual_information(x, x, "infonce")
    assert (found.bound, found.near_ceiling, found.ceiling) == ("lower", True, math.log(100))
    assert found.nats <= found.high <= found.ceiling


def test_labels_match_two_overlapping_gaussians():
    labels = np.random.default_rng(1).random(10_000) < 0.3

    def density(x):
        return 0.7 * stats.norm.pdf(x) + 0.3 * stats.norm.pdf(x - 2)

    truth = integrate.quad(lambda x: -density(x) * math.log(density(x)), -10, 12)[0] - stats.norm.entropy()
    found = mutual_information(normal(10_000, 3) + np.outer(labels, [2, 0, 0]), np.where(labels, "cat", "dog"))
    assert found.low < truth < found.high < found.low + 0.06
    assert (found.bound, found.near_ceiling) == ("lower", False)
    assert found.ceiling == pytest.approx(stats.entropy([0.3, 0.7]), abs=0.01)


@pytest.mark.parametrize("estimator", [None, "smile"])
def test_labels_match_a_noisy_channel(estimator):
    sent, slips = np.random.default_rng(0).integers(4, size=5000), np.arange(5000) % 5 == 0
    truth = math.log(4) - stats.entropy([0.2, 0.8])
    assert mutual_information(sent, (sent + slips) % 4, estimator).nats == pytest.approx(truth, abs=0.06)


def test_labels_that_are_fully_known_reach_their_entropy():
    labels = torch.arange(600) % 3
    found = mutual_information(10 * labels[:, None] + torch.tensor(normal(600, 2)), labels)
    assert (found.nats, found.near_ceiling) == (pytest.approx(math.log(3), abs=0.05), True)


def test_conditional_entropy_matches_gaussians_whatever_the_scale_of_z():
    z, given = gaussians(5000, 4, 2)
    found = conditional_entropy(z, given)
    assert found.unexplained_low < math.exp(-1) < found.unexplained_high < found.unexplained_low + 0.06
    assert found.low < 4 * stats.norm.entropy() - 2 < found.high
    assert (found.bound, found.near_ceiling, found.ceiling) == ("upper", False, pytest.approx(4 * stats.norm.entropy()))
    for scale in (1e-200, 1e200):
        shrunk = conditional_entropy(np.c_[z * scale, np.ones(5000)], given**3)
        assert (shrunk.unexplained, shrunk.nats) == pytest.approx((found.unexplained, found.nats), rel=1e-3)


def test_conditional_entropy_matches_classes_and_a_curve():
    labels, (x, noise) = np.arange(4000) % 2, normal(2, 4000)
    assert conditional_entropy(4 * labels + noise, labels).unexplained == pytest.approx(1 / 5, abs=0.03)
    assert conditional_entropy(x**2 + noise, x).unexplained == pytest.approx(1 / 3, abs=0.06)


def test_neither_noise_nor_a_constant_passes_for_compression():
    z, given = normal(2, 300, 400)
    for found in (conditional_entropy(z, given), conditional_entropy(0 * z, given), conditional_entropy(z, 0 * given)):
        assert (found.unexplained > 0.99, found.near_ceiling) == (True, True)
    assert mutual_information(0 * z, given).nats == pytest.approx(0, abs=0.01)


def test_the_callers_state_neither_matters_nor_changes():
    x, y = gaussians(200, 2, 1)
    expected, state = (mutual_information(x, y), conditional_entropy(x, y)), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert (mutual_information(torch.tensor(x), y), conditional_entropy(x, y)) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert mutual_information(x, y, seed=1) != expected[0]


@pytest.mark.parametrize("estimate", [mutual_information, conditional_entropy])
@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (normal(99), normal(99), "99 rows are too few"),
        (normal(200), normal(201), "has 200 rows and .* has 201"),
        (np.r_[normal(199), np.nan], normal(200), "NaN or an infinity in row 199"),
        (normal(200), [None] + ["cat"] * 199, "lacks some"),
        (normal(200), normal(200) * 1j, "real numbers"),
        (normal(200, 0), normal(200), "shape"),
    ],
)
def test_bad_rows_are_named(estimate, x, y, message):
    with pytest.raises(vtssl.Error, match=message):
        estimate(x, y)


def test_an_estimator_that_does_not_fit_is_refused():
    for estimator, message in (("mine", "must be smile, infonce or classifier"), ("classifier", "y to be labels")):
        with pytest.raises(vtssl.Error, match=message):
            mutual_information(normal(200), normal(200), estimator)


def test_collapse_is_few_directions_or_one_point():
    z = torch.tensor(normal(5000, 16))
    eight = Extent.of(z * (torch.arange(16) < 8))
    assert (eight.effective_rank, eight.collapsed) == (pytest.approx(8, abs=0.01), False)
    assert [Extent.of(rows).collapsed for rows in (z[:, :1] * z[0], 1 + 1e-3 * z, 0 * z)] == [True] * 3


def test_heavy_tails_of_z_are_followed():
    tails = np.random.default_rng(0).standard_cauchy((1000, 3))
    assert conditional_entropy(tails, tails).unexplained < 0.01


def test_integers_that_seldom_repeat_are_amounts_and_strings_never_are():
    x, noise = normal(2, 3000)
    assert mutual_information(x, (1000 * (x + 0.1 * noise)).astype(int)).nats == pytest.approx(
        math.log(101) / 2, rel=0.15
    )
    classes = np.arange(600) % 220
    assert conditional_entropy(normal(220, 4)[classes], classes.astype(str)).unexplained < 0.5
    with pytest.raises(vtssl.Error, match="lacks some"):
        mutual_information(x[:100], ["a"] * 99 + [math.nan])


def test_one_direction_over_faint_noise_is_a_collapse():
    assert Extent.of(torch.from_numpy(normal(1000, 512) * np.r_[225, np.ones(511)])).collapsed


def test_the_default_dtype_neither_matters_nor_changes():
    x, y = gaussians(200, 2, 1)
    expected = mutual_information(x, y)
    torch.set_default_dtype(torch.float64)
    try:
        assert (mutual_information(x, y), torch.get_default_dtype()) == (expected, torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)
