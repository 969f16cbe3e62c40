import json
import re
import shlex
import shutil
import sys

import httpx
import numpy as np
import psutil
import pytest
from scipy.special import log_softmax

from tests.support.engines.servers import STAND_IN, VLLM_ON_A_CPU, vllm_python, vllm_server
from tests.support.failover import broken_stream, greedy_ids, llamacpp_spare
from tests.support.gateway import attached, has_ended, run_cli
from tests.support.http import ADMIN_KEY, COMPLETIONS, LOOPBACK, events, wait_until
from tests.support.parts import SMOL, hub_model
from tests.support.references.forward_pass import assert_close, reference, tokenizer
from tests.support.references.weights import assert_scores, checkpoint, checkpoint_reference
from tokenport_adapters.registry import ReplicaSpec
from tokenport_adapters.remote.vllm.owned import OwnedVllmOptions, command_line
from tokenport_adapters.remote.vllm.sampling import probe_mode

PROMPT = "Once upon a time, there was a"


def test_vllm_stops_when_the_client_leaves(vllm_gateway, vllm_url):
    def metric(name):
        text = httpx.get(f"{vllm_url}/metrics", **LOOPBACK).text
        return float(re.search(rf"^vllm:{name}\S* (\S+)$", text, re.MULTILINE)[1])

    before = metric("generation_tokens_total")
    with vllm_gateway.open_stream(
        COMPLETIONS, prompt="a", max_tokens=1000, ignore_eos=True
    ) as response:
        stream = events(response)
        next(stream)
        wait_until(lambda: metric("num_requests_running") == 1)
    wait_until(lambda: metric("num_requests_running") == 0)
    assert metric("generation_tokens_total") - before < 500


def test_a_prompt_that_fills_its_context_is_refused_before_vllm_does(vllm_gateway):
    error = vllm_gateway.refused("/v1/logprobs", prompt=[504] * 1024)
    assert (error["code"], error["param"]) == ("unsupported_parameter", "prompt")


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
async def test_the_probe_tells_logits_from_logprobs(name):
    class Codec:
        vocab_size, encode = len(tokenizer(name)), tokenizer(name).encode

    def server(values):
        async def ask(job):
            return list(enumerate(np.sort(values(job.prompt)[-1])[::-1][: job.logprobs]))

        return ask

    assert await probe_mode(Codec, server(reference(name).logits)) == "logits"
    assert await probe_mode(Codec, server(reference(name).logprobs)) == "raw"


def test_options_become_vllms_flags():
    options = {
        "tensor_parallel_size": 2,
        "distributed-executor-backend": "ray",
        "enforce_eager": True,
    }
    options |= {
        "enable_prefix_caching": False,
        "hf_overrides": {"a": 1},
        "command": "/env/bin/vllm serve",
    }
    line = command_line(
        ReplicaSpec("own", "org/model", context_length=99), OwnedVllmOptions(**options), 7
    )
    assert " ".join(line) == (
        "/env/bin/vllm serve org/model --max-model-len 99 --tensor-parallel-size 2 "
        "--distributed-executor-backend ray --enforce-eager --no-enable-prefix-caching "
        '--hf-overrides {"a": 1} --max-logprobs 20 --host 127.0.0.1 --port 7'
    )


def test_its_own_server_is_set_up_for_adapters_on_all_ranks_and_for_grammars_in_reasoning():
    options = OwnedVllmOptions(data_parallel_size=2, reasoning_parser="qwen3")
    line = " ".join(command_line(ReplicaSpec("own", "org/model", with_loras=True), options, 7))
    assert "--api-server-count 1" in line
    assert '--structured-outputs-config {"enable_in_reasoning": true}' in line


@pytest.mark.large
def test_a_server_with_a_reasoning_parser_and_speculative_decoding(tmp_path):
    folder = shutil.copytree(checkpoint(0), tmp_path / "model")
    for file in folder.glob("tokenizer*.json"):
        text = file.read_text().replace("<gh_stars>", "<think>").replace("<filename>", "</think>")
        file.write_text(text)
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    flags = ["--max-model-len=256", "--max-num-seqs=4", "--enable-scale-out"]
    flags += ["--reasoning-parser=deepseek_r1", "--speculative-config", json.dumps(drafts)]
    with (
        vllm_server(folder, *flags) as url,
        attached({"engine": "vllm", "url": url}, model={"source": str(folder)}) as gateway,
    ):
        for prompt in ("a", "a<think>"):
            choice = gateway.complete(
                prompt, structured_outputs={"regex": "x[0-9]{3}y"}, max_tokens=20
            )
            assert re.fullmatch("x[0-9]{3}y", choice["text"])
        chosen = {"logprob_token_ids": [5], "logprobs": 0}
        for fields in ({"min_p": 0.1}, {"logit_bias": {"5": 1}}, chosen):
            error = gateway.refused(COMPLETIONS, prompt="a", **fields)
            assert (error["param"] in fields, "speculative" in error["message"]) == (True, True)
        assert_scores(gateway, checkpoint_reference(0))


def test_a_vllm_that_cannot_start_stops_the_gateway_with_the_cause():
    result = run_cli(
        "serve", hub_model(SMOL), "--engine", "vllm", "-o", "command=/no/python", "--port", 0
    )
    assert result.returncode == 1
    assert "/no/python could not be started" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_server_of_its_own_that_dies_is_started_again():
    # The port is the last of the flags.
    script = 'for port; do :; done; exec "$0" "$1" "$2" "$port" 0.001'
    words = ["sh", "-c", script, sys.executable, STAND_IN, hub_model(SMOL) / "tokenizer.json"]
    options = {"command": shlex.join(map(str, words))}
    with attached({"engine": "vllm", "options": options}) as gateway:
        (supervisor,) = psutil.Process(gateway.process.pid).children()
        supervisor.children()[0].kill()
        gateway.wait_for_state("vllm", "down")
        assert gateway.http.get("/ready").status_code == 503
        gateway.wait_for("/ready")
        assert gateway.complete("a", max_tokens=2)["finish_reason"] == "length"


@pytest.mark.large
def test_the_gateway_starts_probes_and_stops_its_own_vllm_and_a_stream_outlives_it():
    options = {
        "command": str(vllm_python()),
        "env": VLLM_ON_A_CPU,
        "dtype": "float32",
        "enforce_eager": True,
    }
    options |= {"max_num_seqs": 4, "logprobs_mode": "processed_logprobs"}
    replicas = [{"engine": "vllm", "options": options}, llamacpp_spare()]
    with attached(*replicas, model={"context_length": 256}, admin_key=ADMIN_KEY) as gateway:
        gateway.model = "smol@vllm"
        fields = {"prompt": PROMPT, "temperature": 0.6, "top_k": 3, "max_tokens": 1, "logprobs": 4}
        (top,) = gateway.complete(logprobs_mode="processed", **fields)["logprobs"]["top_logprobs"]
        logits = np.sort(reference(SMOL).logits(tokenizer(SMOL).encode(PROMPT))[-1])[::-1]
        assert_close(list(top.values()), [*log_softmax(logits[:3] / 0.6), -9999])
        assert gateway.refused(COMPLETIONS, **fields)["param"] == "logprobs_mode"
        (result,) = gateway.score(prompt=PROMPT)
        assert_close(result["logprobs"][1:], reference(SMOL).scores(result["token_ids"]))

        (supervisor,) = set(psutil.Process(gateway.process.pid).children()) - set(gateway.workers())
        family = supervisor.children(recursive=True)
        gateway.model = "smol"
        choice = broken_stream(gateway, supervisor.children()[0].kill, temperature=0)
        assert choice["token_ids"] == greedy_ids()
        # The gateway is stopped while it starts the next.
        parent = psutil.Process(gateway.process.pid)
        (supervisor,) = wait_until(
            lambda: set(parent.children()) - {supervisor, *gateway.workers()}
        )
        family += [supervisor, *wait_until(supervisor.children)]
    wait_until(lambda: all(map(has_ended, family)))
