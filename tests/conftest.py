import gc
import os
import sys

import pytest

from tests.support import lanes
from tests.support.chat import real_template
from tests.support.engines import scripted as scripted_engine
from tests.support.engines.servers import llama_server, vllm_server
from tests.support.engines.triton import MODELS, triton_server
from tests.support.gateway import serving, smol_config
from tests.support.parts import GPT2, SMOL, USES_RANDOM_MODELS, gguf, hub_model
from tests.support.references.weights import checkpoint_gguf, small

lanes.share_the_cores()
os.environ["HF_DATASETS_OFFLINE"] = "1"
# Hundreds of gateways start, and each would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Compiling is half of an install's time, and few of the installed modules are ever imported.
os.environ["PIP_COMPILE"] = "0"
# torch and transformers make every full collection slow.
gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(lanes.lane_of(item)))
        if USES_RANDOM_MODELS and item.get_closest_marker("trained"):
            item.add_marker(pytest.mark.skip("it needs a trained model"))
    yield
    items.sort(key=lanes.urgency)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """Stop a lane's shared engines after its last test, so that their memory is freed."""
    if nextitem and lanes.is_last_with_its_engines(item, nextitem):
        # With no next test, pytest tears down every fixture, the session's included.
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None


@pytest.fixture(scope="session", autouse=True)
def _scripted_engine_is_installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    scripted_engine.register(folder)
    sys.path.append(str(folder))


@pytest.fixture(scope="session")
def _shared_scripted_gateway():
    with scripted_engine.scripted_gateway() as gateway:
        yield gateway


@pytest.fixture
def scripted(_shared_scripted_gateway):
    _shared_scripted_gateway.engine.reset()
    yield _shared_scripted_gateway
    _shared_scripted_gateway.wait_until_idle()


def _serve_smol_and_gpt2(engine, source):
    """Start a gateway on one engine, so that a missing engine skips only its own tests."""
    # A GPU would default to the checkpoint's bfloat16.
    replica = {
        "engine": engine,
        "options": {"dtype": "float32"} if engine == "transformers" else {},
    }
    models = {
        short: {"source": name, "replicas": [{**replica, "source": str(source(name))}]}
        for short, name in (("smol", SMOL), ("gpt2", GPT2))
    }
    if engine == "llamacpp":
        models["small"] = small(replicas=[{"source": str(checkpoint_gguf(0))}])
    return serving(config=_with_tools({"models": models}))


def _with_tools(config):
    """Add SmolLM2 again as the model `tools`, since its own chat template has no tools."""
    config["models"]["tools"] = {**config["models"]["smol"], "chat_template": "chatml-tools"}
    return config


def _attach(replica):
    return serving(config=_with_tools(smol_config(replica)))


@pytest.fixture(scope="session")
def transformers_gateway():
    with _serve_smol_and_gpt2("transformers", hub_model) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def llamacpp_gateway():
    with _serve_smol_and_gpt2("llamacpp", gguf) as gateway:
        yield gateway


@pytest.fixture(scope="session", params=["transformers", "llamacpp"])
def local(request):
    """A real gateway on each local engine in turn. Its first model is SmolLM2."""
    return request.getfixturevalue(f"{request.param}_gateway")


@pytest.fixture(scope="session")
def vllm_url():
    with vllm_server(SMOL, "--max-model-len=1024", "--enable-prompt-tokens-details") as url:
        yield url


@pytest.fixture(scope="session")
def llama_server_url():
    """A llama-server in float32 throughout, so that the contract suite's tolerance holds for it."""
    flags = [
        "--ctx-size",
        4096,
        "--parallel",
        4,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "--flash-attn",
        "off",
    ]
    with llama_server(gguf(SMOL), *flags) as url:
        yield url


@pytest.fixture(scope="session")
def triton():
    with triton_server(MODELS) as server:
        yield server


@pytest.fixture(scope="session")
def vllm_gateway(vllm_url):
    with _attach({"engine": "vllm", "url": f"{vllm_url}/v1/"}) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def llama_server_gateway(llama_server_url):
    with _attach({"engine": "llamacpp", "url": llama_server_url}) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def triton_gateway(triton):
    with _attach({"engine": "triton", "url": triton.grpc, "model": "engine"}) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def _qwen_gateway():
    model = {"chat_template": str(real_template("Qwen-Qwen3-0.6B"))}
    with scripted_engine.scripted_gateway(
        [{"options": {"context_length": 2048}}], model
    ) as gateway:
        yield gateway


@pytest.fixture
def qwen(_qwen_gateway):
    """A scripted engine behind Qwen3's template, which has tools and a switch for thinking."""
    _qwen_gateway.engine.reset()
    yield _qwen_gateway
    _qwen_gateway.wait_until_idle()
