import pytest

from support.gateway import gateway
from support.sdk_types.ends import Host, running_provider
from support.sdk_types.samples import FORMATS


@pytest.fixture(params=FORMATS)
def format(request):
    return request.param


@pytest.fixture(scope="module")
def direct():
    """A host without a gateway."""
    with running_provider() as provider, Host(provider.base_url, provider) as host:
        yield host


@pytest.fixture(scope="module")
def host(stack, request):
    with (
        running_provider() as provider,
        gateway(stack.url, provider.base_url, agent=f"sdk-types-{request.path.stem}") as url,
        Host(url, provider) as host,
    ):
        yield host
