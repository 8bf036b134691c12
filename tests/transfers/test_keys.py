"""Keys that carry their peers and step, TensorFlow's among them."""

import pickle

import pytest

import rdma_transport as rt

SOURCE = "/job:worker/replica:0/task:0/gpu:0"
TARGET = "/job:worker/replica:0/task:1/cpu:0"
TEXT = f"{SOURCE};32e08a6a58e99259;{TARGET};edge_7_fc1/grad;0:0;12"


def test_parse_reads_every_part_and_str_gives_the_text_back():
    key = rt.Key.parse(TEXT)
    assert (key.name, key.src, key.dst, key.step) == ("edge_7_fc1/grad", SOURCE, TARGET, 12)
    assert str(key) == TEXT
    assert rt.Key.parse(TEXT.removesuffix(";12")).step is None


def test_a_negative_step_id_is_read_as_unsigned():
    text = TEXT.replace(";12", ";-1")
    assert rt.Key.parse(text).step == 2**64 - 1
    assert str(rt.Key.parse(text)) == text


def test_keys_compare_hash_and_pickle_by_value():
    for key in (rt.Key("w", 0, "worker:1", 3), rt.Key.parse(TEXT)):
        copy = pickle.loads(pickle.dumps(key))
        assert (copy, hash(copy), str(copy)) == (key, hash(key), str(key))
    assert rt.Key.parse(TEXT) != rt.Key.parse(TEXT.replace("0:0;", "0:1;"))


@pytest.mark.parametrize(
    "text",
    ["", "w", TEXT + ";1", TEXT + "\n", TEXT.replace("32e0", "xyz0"), TEXT + "0" * 19, None],
    ids=["empty", "plain", "extra part", "newline", "incarnation", "huge step", "none"],
)
def test_parse_refuses_other_text(text):
    with pytest.raises(rt.ConfigError):
        rt.Key.parse(text)


def test_a_key_meets_plain_text_with_the_same_peers_and_step(pair):
    key = rt.Key("w", src="worker:0", dst=1, step=3)
    pair.a.send(key, 1)
    pair.a.send("w", 2, 1, step=3)
    assert pair.b.recv("w", 0, step=3) == 1
    receive = pair.b.irecv(key)
    assert (receive.wait(), receive.key, receive.step) == (2, key, 3)


def test_every_part_of_a_parsed_key_counts_in_matching(pair):
    changes = [("gpu:0", "gpu:1"), ("32e0", "32e1"), ("cpu:0", "cpu:1"), ("edge_7", "edge_8")]
    changes += [(";0:0", ";1:0"), (";0:0", ";0:1"), (";12", ";13"), (";12", "")]
    keys = [rt.Key.parse(text) for text in [TEXT, *(TEXT.replace(*it) for it in changes)]]
    for value, key in enumerate(keys):
        pair.a.send(key, value)
    for value, key in reversed(list(enumerate(keys))):
        assert pair.b.recv(key) == value


def test_the_step_of_a_parsed_key_may_be_given_apart(pair):
    pair.a.send(rt.Key.parse(TEXT), 1)
    assert pair.b.recv(rt.Key.parse(TEXT.removesuffix(";12")), step=12) == 1


def test_a_call_may_repeat_its_key_but_not_contradict_it(pair):
    key = rt.Key.parse(TEXT)
    with pytest.raises(rt.ConfigError, match=r"step 12.*13"):
        pair.a.send(key, 0, step=13)
    with pytest.raises(rt.ConfigError, match="names the peer"):
        pair.a.send(key, 0, 0)
    with pytest.raises(rt.ConfigError, match=r"source.*this is worker:1"):
        pair.b.send(key, 0)
    with pytest.raises(rt.ConfigError, match=r"destination.*this is worker:0"):
        pair.a.recv(key)
    pair.a.send(key, 1, "worker:1", step=12)
    assert pair.b.recv(key, 0, step=12) == 1
