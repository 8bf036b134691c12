import pytest


@pytest.fixture
def lone(endpoint, link):
    """`lone(**settings)` makes an endpoint that is in no cluster."""
    return lambda **settings: endpoint(rank=0, size=1, **{"transport": link, **settings})


@pytest.fixture
def linked(lone):
    """A server, a client, and each one's name for the other."""
    server, client = lone(), lone()
    to_server = client.connect(server.listen("127.0.0.1:0"))
    [to_client] = server.guests
    return server, client, to_server, to_client
