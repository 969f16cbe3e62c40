"""Runs the speed benchmarks side by side, and exits 1 if a target is missed.

python -m tests.benchmarks [PART]...
"""

import sys
from importlib import import_module

import pytest

from tests.benchmarks.report import Report

PARTS = (
    "gateway",
    "dialects",
    "sessions",
    "histories",
    "workers",
    "streams",
    "scaling",
    "limits",
    "parsers",
    "llamacpp",
    "llama_servers",
    "transformers",
    "architectures",
    "drafts",
    "evaluation",
    "vllm",
    "affinity",
)


def main():
    chosen, report = sys.argv[1:] or PARTS, Report()
    if unknown := [part for part in chosen if part not in PARTS]:
        sys.exit(f"There is no benchmark '{unknown[0]}'. Choose from: {', '.join(PARTS)}.")
    for part in chosen:
        try:
            import_module(f"tests.benchmarks.speed.{part}").run(report)
        except (pytest.skip.Exception, pytest.fail.Exception) as lack:
            report.missed.append(f"{part} did not run: {lack}")
    print("\n" + "\n".join(f"Missed: {name}" for name in report.missed or ["nothing"]))
    sys.exit(bool(report.missed))


if __name__ == "__main__":
    main()
