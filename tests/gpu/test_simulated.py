"""Runs the GPU tests on the simulated device, in a process of their own."""

import re

import pytest
from support import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("float64", ["1", "0"])
def test_the_gpu_tests_pass_on_the_simulated_device(float64, tmp_path):
    env = {"SIMULATED_FLOAT64": float64, "PYTHONPATH": str(ROOT / "tests/helpers"), "CUDA_VISIBLE_DEVICES": ""}
    arguments = ["-p", "simulated_device", "-p", "no:cacheprovider", "-m", "gpu", "-q", f"--basetemp={tmp_path}"]
    done = python("-m", "pytest", *arguments, ROOT / "tests/gpu", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50
