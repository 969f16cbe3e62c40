import pytest

from tests.support.chat import real_template
from tests.support.engines.scripted import scripted_gateway


@pytest.fixture(scope="module")
def _qwen_gateway():
    model = {"chat_template": str(real_template("Qwen-Qwen3-0.6B"))}
    with scripted_gateway([{"options": {"context_length": 2048}}], model) as gateway:
        yield gateway


@pytest.fixture
def qwen(_qwen_gateway):
    """A scripted engine behind Qwen3's template, which has tools and a switch for thinking."""
    _qwen_gateway.engine.reset()
    yield _qwen_gateway
    _qwen_gateway.wait_until_idle()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
