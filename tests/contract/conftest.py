"""One suite for every adapter: each test here runs on each real engine, through the gateway.

A test marked `declined(field, by=[...])` must, on those engines, meet a refusal of that field.
"""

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
    fields = [
        mark.args[0] for mark in marks if pyfuncitem.callspec.params["engine"] in mark.kwargs["by"]
    ]
    if not fields:
        return (yield)
    with pytest.raises(Unsuccessful) as caught:
        yield
    error = caught.value.error
    assert (caught.value.status, error["code"]) == (400, "unsupported_parameter")
    assert error["param"] in fields
    return True
