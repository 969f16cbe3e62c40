import pytest

from tests.support.gateway import free_port, serving, smol_config
from tests.support.http import ADMIN_KEY, Client
from tests.support.references.weights import checkpoint_gguf, small


@pytest.fixture(scope="module")
def fleet():
    """A small model on transformers and on llama.cpp, with keys, and a trainer's port."""
    replicas = [{"name": "torch"}, {"name": "gguf", "source": str(checkpoint_gguf(0))}]
    model = small(defaults={"logprobs_mode": "processed"})
    keys = [{"name": "team", "key": "sk-team"}]
    config = smol_config(*replicas, model=model, api_keys=keys, admin_key=ADMIN_KEY)
    config["limits"] = {"max_top_logprobs": 32}
    with serving("--trainer-port", port := free_port(), config=config) as gateway:
        gateway.trainer = Client(f"http://127.0.0.1:{port}")
        yield gateway
