"""`make gpu-check`, as far as a machine without a GPU can run it."""

import os
import subprocess
import sys

from tests.support.parts import ROOT


def gpu_check(*arguments, **variables):
    command = [sys.executable, "-m", "tests.gpu_check", *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def test_it_does_not_pass_without_a_gpu():
    result = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, "no CUDA device" in result.stderr) == (1, True)


def test_with_no_hub_it_takes_random_models(tmp_path):
    chosen = "transformers and (test_scores_equal_a_plain or test_a_bad_word)"
    no_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = gpu_check("--cpu", "--no-benchmarks", "-k", chosen, **no_hub)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "random models" in result.stdout and "2 passed, 1 skipped" in result.stdout
