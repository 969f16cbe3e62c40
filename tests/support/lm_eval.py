"""Stock lm-eval, on a small task written for these tests."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.support.parts import SMOL, hub_model
from tests.support.reference import assert_close

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Rome", "the moon"], 0),
    ("How many legs has a spider?", ["2", "eight", "one hundred"], 1),
    ("Which of these is a crab?", ["🚗", "月", "🦀"], 2),
    ("What does len([1, 2]) return?", ["2", "[1, 2]", "None"], 0),
]


def evaluate(backend, arguments):
    """Each choice's log-likelihood and whether it is greedy, in order."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        rows = [
            {"question": text, "choices": choices, "answer": answer}
            for text, choices, answer in QUESTIONS
        ]
        (folder / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = {
            "task": "quiz",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc"}],
        }
        (folder / "quiz.yaml").write_text(yaml.safe_dump(task))
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += [
            "--tasks",
            "quiz.yaml",
            "--batch_size",
            "4",
            "--device",
            "cpu",
            "--log_samples",
            "--output_path",
            "out",
        ]
        environment = {**os.environ, "HF_DATASETS_CACHE": name, "HF_DATASETS_OFFLINE": "1"}
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr[-3000:]
        lines = next(folder.glob("out/**/samples_*.jsonl")).read_text().splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    return [
        (float(score), greedy) for sample in samples for score, greedy in sample["filtered_resps"]
    ]


@cache
def own_backend():
    return evaluate("hf", f"pretrained={hub_model(SMOL)},dtype=float32")


def assert_matches_own_backend(url, tolerance=0.01):
    arguments = f"model=smol,base_url={url}/v1/completions,tokenizer={hub_model(SMOL)}"
    scores, greedy = zip(*evaluate("local-completions", arguments), strict=True)
    expected_scores, expected_greedy = zip(*own_backend(), strict=True)
    assert (len(scores), greedy) == (12, expected_greedy)
    assert_close(scores, expected_scores, tolerance)
