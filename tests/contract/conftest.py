"""One suite for every adapter: each test here runs on each real engine, through the gateway."""

import pytest


@pytest.fixture(scope="session", params=["transformers", "llamacpp"])
def engine(request):
    return request.getfixturevalue(f"{request.param}_gateway")
