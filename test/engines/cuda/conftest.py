import pytest


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request):
    """Where the kernels run, for `support.networks.prepare`."""
    return request.param
