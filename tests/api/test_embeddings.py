"""all-MiniLM-L6-v2 on every engine, against sentence-transformers."""

import json
import shutil
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from tests.support.engines.proxy import Proxy
from tests.support.engines.servers import vllm_server
from tests.support.engines.triton import EMBEDDERS, triton_server
from tests.support.gateway import run_cli, serving
from tests.support.http import COMPLETIONS, Client
from tests.support.parts import MINILM, gguf, hub_model
from tests.support.references.forward_pass import TEXTS, assert_close, embedded
from tests.support.references.sentence_models import encoded, sentence_model
from tokenport.config.schema import ModelConfig
from tokenport.text.embedding_settings import load_embedding_settings
from tokenport_adapters.errors import LoadError

pytestmark = pytest.mark.large

PATH = "/v1/embeddings"
INPUTS = [*TEXTS, "", "Hi", "The tide came in over the flats, and the birds rose. " * 15]
LONG = "word " * 300
REPLICAS = ["transformers", "llamacpp", "vllm", "states", "pooled"]


@pytest.fixture(scope="module")
def pooling_vllm():
    """vLLM, behind a proxy that keeps the number of inputs of each call in `calls`."""

    async def record(request):
        proxy.calls.append(len((await request.json())["input"]))
        return await proxy.forward(request)

    with vllm_server(MINILM, "--runner=pooling") as url, Proxy(url) as proxy:
        proxy.routes[PATH], proxy.calls = record, []
        yield proxy.start()


@pytest.fixture(scope="module")
def gateway(pooling_vllm):
    with ExitStack() as stack:
        triton = stack.enter_context(triton_server(EMBEDDERS))
        replicas = [
            {"engine": "transformers"},
            {"engine": "llamacpp", "source": str(gguf(MINILM))},
            {"engine": "vllm", "url": pooling_vllm.url},
            {"name": "states", "engine": "triton", "url": triton.grpc, "model": "states"},
            {"name": "pooled", "engine": "triton", "url": triton.http, "model": "pooled"},
        ]
        mini = {"source": str(hub_model(MINILM)), "task": "embed", "replicas": replicas}
        changed = {"pooling": "cls", "normalize": False, "accept_token_ids": True}
        models = {"mini": mini, "cls": {**mini, **changed, "replicas": replicas[1:]}}
        for kind in ("narrow", "deep"):
            models[kind] = {**mini, "source": str(sentence_model(kind)), "replicas": replicas[2:]}
        yield stack.enter_context(serving(config={"models": models}))


def vectors(gateway, given, **fields):
    return np.array(
        [each["embedding"] for each in gateway.post(PATH, input=given, **fields)["data"]]
    )


@pytest.mark.parametrize("replica", REPLICAS)
def test_embeddings_match_alone_and_in_a_padded_batch(gateway, replica):
    # A model that takes text cannot be given a prompt with an unknown character.
    inputs = INPUTS[3:4] + INPUTS[5:] if replica == "pooled" else INPUTS
    wanted = np.array([embedded(text) for text in inputs])
    together = vectors(gateway, inputs, model=f"mini@{replica}")
    alone = [vectors(gateway, text, model=f"mini@{replica}")[0] for text in inputs]
    print(replica, np.abs(together - wanted).max())
    assert_close(together, wanted, 1e-4)
    assert_close(alone, wanted, 1e-4)


@pytest.mark.parametrize("replica", REPLICAS[1:])
def test_another_pooling_is_honoured_where_the_gateway_has_the_states_and_else_refused(
    gateway, replica
):
    if replica in ("vllm", "pooled"):
        assert gateway.refused(PATH, model=f"cls@{replica}", input="a")["param"] == "pooling"
        return
    wanted = embedded(TEXTS[3], output_value="token_embeddings")[0]
    ids = gateway.post("/tokenize", prompt=TEXTS[3])["tokens"]
    for given in (TEXTS[3], ids):
        assert_close(vectors(gateway, given, model=f"cls@{replica}")[0], wanted, 1e-4)


def test_the_sdk_reads_base64_and_fewer_dimensions_are_normalised_again(gateway):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused")
    reply = client.embeddings.create(model="mini@transformers", input=TEXTS, dimensions=32)
    wanted = embedded(TEXTS)[:, :32]
    assert_close(
        [each.embedding for each in reply.data],
        wanted / np.linalg.norm(wanted, axis=1)[:, None],
        1e-4,
    )
    counts = [gateway.post("/tokenize", prompt=text)["count"] for text in TEXTS]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(counts)


def test_a_long_input_is_refused_or_on_request_cut_as_sentence_transformers_does(gateway):
    error = gateway.refused(PATH, input=["a", LONG])
    assert (error["param"], "302" in error["message"], "256" in error["message"]) == (
        "input[1]",
        True,
        True,
    )
    for replica in REPLICAS[:3]:
        cut = vectors(gateway, LONG, model=f"mini@{replica}", truncate_prompt_tokens=-1)
        assert_close(cut[0], embedded(LONG), 1e-4)


def test_langchains_foreign_ids_are_refused_with_a_remedy_that_works(gateway):
    assert "check_embedding_ctx_length" in gateway.refused(PATH, input=[[9906, 1917]])["message"]
    where = {"base_url": f"{gateway.url}/v1", "api_key": "unused", "model": "mini@llamacpp"}
    client = OpenAIEmbeddings(check_embedding_ctx_length=False, **where)
    assert_close(client.embed_documents(TEXTS), embedded(TEXTS), 1e-4)


def test_many_inputs_come_back_in_order(gateway):
    texts = [f"number {at} " * (1 + at % 5) for at in range(200)]
    for replica in REPLICAS[:2]:
        assert_close(vectors(gateway, texts, model=f"mini@{replica}"), embedded(texts), 1e-4)


def test_a_requests_inputs_share_calls_to_vllm(gateway, pooling_vllm):
    texts = [f"number {at} " * (1 + at % 5) for at in range(200)]
    pooling_vllm.calls.clear()
    assert_close(vectors(gateway, texts, model="mini@vllm"), embedded(texts), 1e-4)
    assert sorted(pooling_vllm.calls) == [8, 64, 64, 64]


@pytest.mark.parametrize("replica", REPLICAS[2:])
def test_a_prompt_reaches_every_server(gateway, replica):
    given = vectors(gateway, TEXTS[3:], model=f"mini@{replica}", prompt="query: ")
    assert_close(given, embedded(TEXTS[3:], prompt="query: "), 1e-4)


@pytest.mark.parametrize("kind", ["narrow", "deep"])
def test_dense_layers_follow_the_pooling_of_a_triton_models_states(gateway, kind):
    given = vectors(gateway, TEXTS, model=f"{kind}@states", prompt_name="passage")
    assert_close(given, encoded(kind, TEXTS, prompt_name="passage"), 1e-4)


@pytest.mark.parametrize("replica", ["vllm", "pooled"])
def test_a_server_that_pools_without_the_dense_layers_is_not_believed(gateway, replica):
    assert "384" in gateway.refused(PATH, 502, model=f"narrow@{replica}", input="a")["message"]
    assert gateway.refused(PATH, model=f"deep@{replica}", input="a")["param"] == "dense"


def test_what_does_not_suit_the_model_is_refused(gateway, scripted):
    assert "384" in gateway.refused(PATH, input="a", dimensions=385)["message"]
    assert "special" in gateway.refused(PATH, input="a", truncate_prompt_tokens=2)["message"]
    assert gateway.refused(PATH, input=[])["param"] == "input"
    assert gateway.refused(COMPLETIONS, prompt="a")["code"] == "wrong_task"
    assert Client(scripted.url).refused(PATH, input="a")["code"] == "wrong_task"


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", [{"type": "sentence_transformers.models.LSTM", "path": "2"}], "LSTM"),
        ("modules.json", [], "Set pooling"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "Set pooling"),
    ],
)
def test_files_that_ask_for_what_is_not_done_stop_the_load(tmp_path, file, content, cause):
    folder = shutil.copytree(
        hub_model(MINILM), tmp_path / "m", ignore=lambda *_: ["model.safetensors"]
    )
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(LoadError, match=cause):
        load_embedding_settings(ModelConfig(source=str(folder), task="embed"))


def test_a_gguf_file_alone_needs_only_its_pooling_and_task():
    assert "task: embed" in run_cli("serve", gguf(MINILM), "--port", 0).stderr
    model = {"source": str(gguf(MINILM)), "task": "embed", "pooling": "mean"}
    with serving(config={"models": {"mini": model}}) as gateway:
        assert_close(vectors(gateway, TEXTS[2:]), embedded(TEXTS[2:]), 1e-4)
