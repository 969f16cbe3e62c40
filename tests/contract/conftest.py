"""One suite for every adapter: each test here runs on each real engine, through the gateway.

A test marked `declined(*fields, by=[...])` must, on those engines, meet a refusal of one of them.
"""

import openai
import pytest

from tests.support.http import Unsuccessful


@pytest.fixture(
    scope="session", params=["transformers", "llamacpp", "llama_server", "vllm", "triton"]
)
def engine(request):
    return request.getfixturevalue(f"{request.param}_gateway")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    marks = pyfuncitem.iter_markers("declined")
    engine = pyfuncitem.callspec.params.get("engine")
    fields = [field for mark in marks if engine in mark.kwargs["by"] for field in mark.args]
    if not fields:
        return (yield)
    with pytest.raises((Unsuccessful, openai.BadRequestError)) as caught:
        yield
    error = caught.value.body
    assert (caught.value.status_code, error["code"]) == (400, "unsupported_parameter")
    assert error["param"] in fields
    return True
