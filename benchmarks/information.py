"""The estimators on correlated Gaussians, whose mutual information is known.

The default is the test of the SMILE paper (Song and Ermon, 2019).
"""

import argparse
import math
import time

import numpy as np

from vtssl.information import mutual_information


def gaussians(rows: int, dimensions: int, nats: float) -> tuple[np.ndarray, np.ndarray]:
    x, noise = np.random.default_rng(0).normal(size=(2, rows, dimensions))
    left = math.exp(-2 * nats / dimensions)
    return x, math.sqrt(1 - left) * x + math.sqrt(left) * noise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--dimensions", type=int, default=20)
    parser.add_argument("--nats", type=float, nargs="+", default=[2, 4, 6, 8, 10])
    parser.add_argument("--cubed", action="store_true", help="cube each coordinate, which leaves the truth as it is")
    given = parser.parse_args()
    print("| True nats | Estimator | Estimate | 95% interval | Near its ceiling | Seconds |\n" + "|---" * 6 + "|")
    for nats in given.nats:
        x, y = (side ** (3 if given.cubed else 1) for side in gaussians(given.rows, given.dimensions, nats))
        for estimator in ("smile", "infonce"):
            started = time.perf_counter()
            found = mutual_information(x, y, estimator)
            interval, seconds = f"{found.low:.2f} to {found.high:.2f}", time.perf_counter() - started
            cells = (f"{nats:g}", estimator, f"{found.nats:.2f}", interval, found.near_ceiling, f"{seconds:.0f}")
            print("|", " | ".join(map(str, cells)), "|", flush=True)
