import pytest


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
