"""Stock lm-eval's figures for a task of `loglikelihood_rolling`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.references.answer_cache import remembered

FIGURES = ("word_perplexity", "byte_perplexity", "bits_per_byte")


@remembered
def lm_eval_figures(model, texts, arguments):
    """Return the `hf` backend's figures, with the texts' log-likelihood as `sum_logprob`."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    with TemporaryDirectory() as folder:
        file = Path(folder) / "texts.jsonl"
        file.write_text("\n".join(json.dumps({"text": text}) for text in texts))
        task = {
            "task": "texts",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": folder},
            "test_split": "test",
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "metric_list": [{"metric": name} for name in FIGURES],
        }
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        arguments = f"pretrained={model},dtype=float32,{arguments}"
        result = simple_evaluate("hf", arguments, [task], device="cpu", **options)
    total = sum(sample["filtered_resps"][0] for sample in result["samples"]["texts"])
    figures = {name: result["results"]["texts"][f"{name},none"] for name in FIGURES}
    return figures | {"sum_logprob": total}
