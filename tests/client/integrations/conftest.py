import os

import pytest

from keepline.client import BlockingClient
from keepline.client.integrations.connections import connections

os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


@pytest.fixture(autouse=True)
def _fresh_connections():
    yield
    connections.close()


@pytest.fixture
def logged(stack):
    """A session's events, and a handle on it."""
    with BlockingClient.connect(stack.url) as client:

        def read(agent, name):
            session = client.session(agent, name)
            return session._loop.run(session._session._state_from(1)).events, session

        yield read
