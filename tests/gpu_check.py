"""Runs the local engines' contract tests and benchmarks on this machine's GPU.

python -m tests.gpu_check [--random-models] [--cpu] [--no-benchmarks] [ARGUMENT FOR PYTEST]...
"""

import argparse
import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tests.support.parts import GPT2, RANDOM_VARIABLE, ROOT, SMOL, hub_model
from tests.support.random_hub import build_random_models

RUNNER_TESTS = ("gpu", "architectures", "kv_caches", "decoding_runners")
TESTS = ["tests/contract", *(f"tests/adapters/local/test_{each}.py" for each in RUNNER_TESTS)]


def reaches_a_hub():
    try:
        return all(map(hub_model, (SMOL, GPT2)))
    except (pytest.skip.Exception, pytest.fail.Exception):
        return False


def uses_llama_cpp(on_cpu):
    if not find_spec("llama_cpp"):
        return False
    return on_cpu or import_module("llama_cpp").llama_supports_gpu_offload()


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_check",
        epilog="Other arguments go to pytest. With make, put them all in ARGS='...'.",
        allow_abbrev=False,
    )
    parser.add_argument("--random-models", action="store_true", help="even if a hub answers")
    parser.add_argument("--cpu", action="store_true", help="rehearse the check without a GPU")
    parser.add_argument("--no-benchmarks", action="store_true", help="run only the tests")
    given, for_pytest = parser.parse_known_args()
    if not (given.cpu or torch.cuda.is_available()):
        sys.exit("torch finds no CUDA device. To rehearse the check on the CPU, add --cpu.")
    print("On", "the CPU" if given.cpu else torch.cuda.get_device_name())
    variables = {"CUDA_VISIBLE_DEVICES": ""} if given.cpu else {}
    if given.random_models or not reaches_a_hub():
        print("With small random models, and without the tests that need trained ones")
        build_random_models()
        variables[RANDOM_VARIABLE] = "1"
    left_out, parts = ["vllm", "triton", "llama_server"], ["transformers", "architectures"]
    if uses_llama_cpp(given.cpu):
        parts.append("llamacpp")
    else:
        print("Without llama.cpp, which is not installed with CUDA")
        left_out += ["llamacpp", "llama.cpp"]
    commands = {"tests": ["pytest", *TESTS, "-k", f"not ({' or '.join(left_out)})", *for_pytest]}
    if not given.no_benchmarks:
        commands["benchmarks"] = ["tests.benchmarks", *parts]
    sys.stdout.flush()
    codes = {
        name: subprocess.call([sys.executable, "-m", *each], cwd=ROOT, env=os.environ | variables)
        for name, each in commands.items()
    }
    for name, code in codes.items():
        print(f"The {name} {'FAILED' if code else 'passed'}.")
    sys.exit(any(codes.values()))


if __name__ == "__main__":
    main()
