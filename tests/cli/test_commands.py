import os
import signal
import socket
import sys

import pytest

from tests.support.gateway import free_port, has_ended, run_cli, serving
from tests.support.http import ADMIN_KEY, COMPLETIONS, wait_until
from tests.support.parts import GPT2, SMOL, gguf, hub_model, run
from tests.support.references.weights import checkpoint_gguf


def failure(*arguments, **options):
    """Run a command that must fail, and return its error line."""
    result = run_cli(*arguments, **options)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: ")
    return last


def test_check_accepts_a_good_config_and_points_at_a_bad_line(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text("models:\n  smol:\n    source: ./smol.gguf\n")
    result = run_cli("check", file)
    assert (result.returncode, "smol: llamacpp" in result.stdout) == (0, True)
    assert "smol.gguf does not exist" in result.stderr
    file.write_text("models:\n  smol:\n    sorce: x\n")
    assert f"{file}:3: models.smol.sorce" in failure("check", file)


@pytest.mark.parametrize(
    "defaults",
    [
        "{num_beams: 2, penalty_alpha: 0.5, top_k: 4}",
        "{min_tokens: 9, max_tokens: 4}",
        "{num_beams: 2, return_sampling_mask: true}",
        "{logprobs: 21}",
    ],
)
def test_check_finds_defaults_that_conflict(tmp_path, defaults):
    (file := tmp_path / "c.yaml").write_text(f"models:\n  m: {{source: a/b, defaults: {defaults}}}")
    assert "c.yaml:2: models.m.defaults" in failure("check", file)


def test_an_admin_key_from_the_environment_shows_the_checkpoint_that_others_do_not_see():
    first, second = map(str, map(checkpoint_gguf, (0, 1)))
    environment = os.environ | {"TOKENPORT_ADMIN_KEY": ADMIN_KEY}
    with serving(first, "--name", "smol", env=environment) as gateway:

        def described():
            (series,) = (x for x in gateway.samples() if x.name == "tokenport_replica_info")
            names = ("device", "weight_version", "checkpoint")
            card = gateway.replicas("smol")["llamacpp"]
            assert [series.labels[x] for x in names] == [card.get(x, "") for x in names]
            return [card.get(x) for x in names]

        assert described() == ["cpu", "0", None]
        gateway.http.headers["authorization"] = f"Bearer {ADMIN_KEY}"
        assert described() == ["cpu", "0", first]
        gateway.admin("models/smol/weights", source=second, version="b").raise_for_status()
        assert described() == ["cpu", "b", second]
        version = gateway.http.get("/version").json()["version"]
    assert run_cli("--version").stdout == f"tokenport {version}\n"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ([], "MODEL or --config"),
        (["--config", "missing.yaml"], "No such file"),
        (["./missing-folder"], "does not exist"),
        (["config.yaml"], "--config config.yaml"),
        (["missing.gguf"], "does not exist"),
        (["no such model"], "hub did not give it"),
        ([SMOL, "--engine", "transformer"], "'transformers'"),
        ([SMOL, "-o", "dtpye=float32"], "'dtype'"),
        ([SMOL, "-o", "dtype"], "KEY=VALUE"),
    ],
)
def test_a_mistake_gets_one_line_with_the_remedy(arguments, remedy):
    assert remedy in failure("serve", *arguments, "--port", 0)


def test_a_batch_job_against_a_url_loads_none_of_the_server():
    program = "import sys, tokenport.cli.commands, tokenport.batch.job; print(*sys.modules)"
    modules = set(run(sys.executable, "-c", program).split())
    assert "tokenport.cli.serve" in modules and not modules & {"fastapi", "tokenizers"}


def test_a_port_in_use_is_found_before_any_load():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in failure("serve", SMOL, "--port", taken.getsockname()[1])


def test_weights_with_another_vocabulary_are_refused():
    arguments = [gguf(GPT2), "--tokenizer", hub_model(SMOL), "--port", 0]
    assert "vocabulary is not the tokenizer's" in failure("serve", *arguments)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_it_is_alive_during_a_load_and_a_signal_then_leaves_no_child(number):
    with serving(hub_model(SMOL), "--name", "smol", until="/health") as gateway:
        (worker,) = wait_until(gateway.workers)
        # Holds the load where it is, however fast the machine.
        worker.suspend()
        assert gateway.http.get("/ready").status_code == 503
        assert gateway.replicas("smol")["transformers"]["state"] == "loading"
        assert "loading" in gateway.refused(COMPLETIONS, 503, prompt="a")["message"]
        worker.resume()
        gateway.process.send_signal(number)
        assert gateway.process.wait(60) == (-number if number == signal.SIGKILL else 0)
        wait_until(lambda: has_ended(worker))
        assert "Traceback" not in gateway.log
        assert number == signal.SIGKILL or "stopped before the models had loaded" in gateway.log


def test_an_engine_that_is_down_gets_one_warning_with_the_remedy():
    url = f"http://127.0.0.1:{free_port()}"
    with serving(hub_model(SMOL), "--engine", "vllm", "--url", url) as gateway:
        assert "'vllm' is down" in gateway.refused(COMPLETIONS, 503, prompt="a")["message"]
        (warning,) = [line for line in gateway.log.splitlines() if "WARNING" in line]
    assert "Check its server" in warning
