"""An address is taken as people paste it, and its token is shown nowhere."""

import logging
import traceback

import pytest

import rdma_transport as rt


@pytest.fixture
def link():
    return "tcp"


@pytest.fixture
def served(lone, caplog):
    """A server, its address and a client. The token must not be logged."""
    caplog.set_level(logging.DEBUG)
    server, client = lone(), lone()
    address = server.listen("127.0.0.1:0")
    yield server, address, client
    seen = [
        record.getMessage() for when in ("setup", "call") for record in caplog.get_records(when)
    ]
    assert_hidden(address, [seen, server, client, server.stats(), client.stats()])


def assert_hidden(address, shown):
    token, text = address[-32:], repr(shown).lower()
    assert not any(token[start : start + 8] in text for start in range(25))


def refusal_of(call, *arguments):
    with pytest.raises(rt.ConfigError) as caught:
        call(*arguments)
    return [*traceback.format_exception(caught.value), vars(caught.value)]


def test_stray_characters_make_no_difference(served):
    server, address, client = served
    name = client.connect(address)
    forms = [f" {address}\r\n", f"\ufeff{address}\xa0", f'"{address}"\n', address.upper()]
    forms += [f"{address}\n".encode(), f"{address[:30]}\n  {address[30:]}"]
    assert [client.connect(form) for form in forms] == [name] * len(forms)
    assert len(server.guests) == 1


def test_a_wrong_token_is_refused(served, caplog):
    server, address, client = served
    wrong = address[:-1] + ("1" if address.endswith("0") else "0")
    shown = refusal_of(client.connect, wrong)
    assert "the token is wrong" in shown[-2]
    assert_hidden(address, shown)
    assert server.guests == client.guests == []


def test_a_mistyped_or_misplaced_address_is_not_quoted(served):
    _, address, client = served
    marks = [index for index, letter in enumerate(address) if letter in ":/"]
    damaged = [address[:index] + address[index + 1 :] for index in [0, *marks, len(address) - 9]]
    damaged += [
        address[7:],
        address[-32:],
        address * 2,
        address[:-9] + "z" + address[-8:],
        [address],
    ]
    for text in damaged:
        assert_hidden(address, refusal_of(client.connect, text))
    for text in (address, address[7:], address[-32:], address[:-9] + "z" + address[-8:]):
        assert_hidden(address, refusal_of(client.send, "x", 1, text))
        assert_hidden(address, refusal_of(client.disconnect, text))
        assert_hidden(address, refusal_of(client.listen, text))
        assert_hidden(address, refusal_of(rt.Endpoint, {"worker": [text]}))
    assert "the limit is 8192" in refusal_of(client.connect, "x" * 10**6)[-2]
