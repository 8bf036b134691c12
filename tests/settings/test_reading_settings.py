"""Keywords and variables, and which of them wins."""

import itertools
import math
import os
import pathlib

import numpy as np
import pytest

import rdma_transport as rt
from rdma_transport._device_list import DeviceList
from rdma_transport._settings import FIELDS, Settings, read_settings


def devices(*entries, excludes=False):
    pairs = (it if isinstance(it, tuple) else (it, None) for it in entries)
    return DeviceList(frozenset(pairs), excludes)


# For each setting: a keyword's value, a variable's text, and what each is read as.
GOOD = {
    "transport": ("tcp", "tcp", "shm", "shm"),
    "timeout": (5, 5.0, "inf", math.inf),
    "connect_timeout": (math.inf, math.inf, "2.5", 2.5),
    "peer_timeout": (0.5, 0.5, "90", 90.0),
    "stall_warning": (3, 3.0, "1e3", 1000.0),
    "spin": (0, 0.0, " 250 µs", 250e-6),
    "max_buffered_bytes": (0, 0, "4096", 4096),
    "auth": (True, True, "off", False),
    "secret": (b"\xff one", b"\xff one", "two", b"two"),
    "interface": ("lo", "lo", "127.0.0.0/8", "127.0.0.0/8"),
    "rails": (1, 1, "8", 8),
    "root": ("localhost:1", ("localhost", 1), "[::1]:65535", ("::1", 65535)),
    "ports": (range(1, 65536), range(1, 65536), "30000-30063", range(30000, 30064)),
    "trace": (pathlib.Path("/one"), "/one", "/two/", "/two"),
    "cuda_ipc": (False, False, "On", True),
    "gpudirect": (False, False, "1", True),
    "cuda_device": (0, 0, "3", 3),
    "verbs_device": ("mlx5_0", devices("mlx5_0"), "^rxe0", devices("rxe0", excludes=True)),
    "verbs_port": (1, 1, "255", 255),
    "verbs_gid_index": (0, 0, "255", 255),
    "verbs_pkey_index": (1, 1, "65535", 65535),
    "verbs_queue_depth": (1, 1, "65536", 65536),
    "verbs_timeout": (0, 0, "31", 31),
    "verbs_retry_count": (0, 0, "6", 6),
    "verbs_service_level": (1, 1, "15", 15),
    "verbs_mtu": (256, 256, "4096", 4096),
    "verbs_traffic_class": (106, 106, "255", 255),
    "ofi_provider": ("tcp", "tcp", "verbs;ofi_rxm", "verbs;ofi_rxm"),
}
TENSORFLOW_VARIABLES = {
    "RDMA_DEVICE": "verbs_device",
    "RDMA_DEVICE_PORT": "verbs_port",
    "RDMA_GID_INDEX": "verbs_gid_index",
    "RDMA_PKEY": "verbs_pkey_index",
    "RDMA_QP_PKEY_INDEX": "verbs_pkey_index",
    "RDMA_QUEUE_DEPTH": "verbs_queue_depth",
    "RDMA_QP_QUEUE_DEPTH": "verbs_queue_depth",
    "RDMA_TIMEOUT": "verbs_timeout",
    "RDMA_QP_TIMEOUT": "verbs_timeout",
    "RDMA_RETRY_CNT": "verbs_retry_count",
    "RDMA_QP_RETRY_COUNT": "verbs_retry_count",
    "RDMA_SL": "verbs_service_level",
    "RDMA_QP_SL": "verbs_service_level",
    "RDMA_MTU": "verbs_mtu",
    "RDMA_QP_MTU": "verbs_mtu",
    "RDMA_TRAFFIC_CLASS": "verbs_traffic_class",
}
ANY_TEXT = ("secret", "interface", "trace", "verbs_device", "ofi_provider")
BAD_SECONDS = [0, -1, math.nan, True, 1j, "soon", "5m", "5ms", "1,5"]
BAD = {
    "transport": ["rdma", "tcp,shm", 1],
    "timeout": BAD_SECONDS,
    "connect_timeout": BAD_SECONDS,
    "peer_timeout": BAD_SECONDS,
    "stall_warning": BAD_SECONDS,
    "spin": [-1, math.nan, True, 100, "100", "5m", "5ns", "s", "1,5ms"],
    "max_buffered_bytes": [-1, math.nan, True, "lots", "-1GiB", "1,024", "1.2.3M", "1PiB"],
    "auth": ["maybe", 2],
    "secret": [b"", 5, ["one"]],
    "interface": [0, b"lo"],
    "rails": [0, 9, 1.5, True, "all"],
    "ofi_provider": [0, ["efa"]],
    "root": ["node0", "node0:0", "node0:65536", "::1:80", 29400],
    "ports": [0, 65536, True, "any", "0-9", "9-1", "1-65536", "1-", "1-2-3", "1,2", "1-9/udp"],
    "trace": [True, b"/tmp"],
    "cuda_ipc": ["maybe", 2],
    "gpudirect": ["auto", 0.5],
    "cuda_device": ["cuda", -1, 256],
    "verbs_device": [
        0,
        [],
        [0],
        b"mlx5_0",
        ",",
        "^",
        "a,^b",
        "a:0",
        "a:256",
        "a:",
        "a:b",
        "mlx5_*",
    ],
    "verbs_port": [0, 256, 1.5, True, "one"],
    "verbs_gid_index": [-1, 256],
    "verbs_pkey_index": [-1, 65536],
    "verbs_queue_depth": [0, 65537, math.inf],
    "verbs_timeout": [-1, 32],
    "verbs_retry_count": [-1, 8],
    "verbs_service_level": [-1, 16],
    "verbs_mtu": [0, 1500, 8192],
    "verbs_traffic_class": [-1, 256],
}


def variable_of(name):
    return f"RDMA_TRANSPORT_{name.upper()}"


@pytest.mark.parametrize(
    "text", ["0.002", "2e-3", "2ms", "2 MS", "2000us", "2000\u03bcs", "0.002 s"]
)
def test_spin_may_be_written_with_a_unit(text):
    assert read_settings({"spin": text}, {}).spin == 0.002


def test_nothing_given_means_the_defaults():
    assert read_settings({}, {}) == Settings()


@pytest.mark.parametrize("name", FIELDS)
def test_a_keyword_wins_over_its_variable_which_wins_over_the_default(name):
    value, from_keyword, text, from_variable = GOOD[name]
    assert len({from_keyword, from_variable, FIELDS[name].default}) == (
        2 if isinstance(value, bool) else 3
    )
    environment = {variable_of(name): text}
    assert read_settings({name: value}, {}) == Settings(**{name: from_keyword})
    assert read_settings({}, environment) == Settings(**{name: from_variable})
    assert read_settings({name: value}, environment) == Settings(**{name: from_keyword})
    assert read_settings({name: None}, environment) == Settings(**{name: from_variable})
    assert read_settings({name: text}, {}) == Settings(**{name: from_variable})


@pytest.mark.parametrize("name", FIELDS)
def test_space_around_a_variable_is_ignored_and_a_blank_one_is_unset(name):
    *_, text, expected = GOOD[name]
    assert getattr(read_settings({}, {variable_of(name): f" {text}\r\n"}), name) == expected
    assert read_settings({}, {variable_of(name): " "}) == Settings()


@pytest.mark.parametrize(("variable", "name"), TENSORFLOW_VARIABLES.items())
def test_tensorflows_variables_count_unless_the_librarys_own_is_set(variable, name):
    value, ours, text, theirs = GOOD[name]
    assert read_settings({}, {variable: text}) == Settings(**{name: theirs})
    assert read_settings({name: value}, {variable: text}) == Settings(**{name: ours})
    both = {variable: text, variable_of(name): str(value)}
    assert read_settings({}, both) == Settings(**{name: ours})


def test_two_spellings_of_one_variable_must_agree():
    assert read_settings({}, {"RDMA_SL": "3", "RDMA_QP_SL": " 03"}).verbs_service_level == 3
    with pytest.raises(rt.ConfigError, match="RDMA_SL and RDMA_QP_SL"):
        read_settings({}, {"RDMA_SL": "3", "RDMA_QP_SL": "4"})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("transport", "TCP", "tcp"),
        ("timeout", "30s", 30),
        ("timeout", "0.5 s", 0.5),
        ("timeout", "Infinity", math.inf),
        ("timeout", np.float32(2), 2),
        ("max_buffered_bytes", 1e9, 10**9),
        ("max_buffered_bytes", "1e9", 10**9),
        ("max_buffered_bytes", "1_000", 1000),
        ("max_buffered_bytes", "100B", 100),
        ("max_buffered_bytes", "64k", 64 << 10),
        ("max_buffered_bytes", "512MiB", 512 << 20),
        ("max_buffered_bytes", "512Mi", 512 << 20),
        ("max_buffered_bytes", "1.5 G", 3 << 29),
        ("max_buffered_bytes", "2GB", 2 * 10**9),
        ("max_buffered_bytes", "inf", 1 << 62),
        ("max_buffered_bytes", 10**400, 1 << 62),
        ("root", "tcp://Node0:80", ("node0", 80)),
        *(
            ("ports", f"300{between}363{end}", range(300, 364))
            for between in ("-", " - ", ":", "..", " ", "\t", " to ", "\u2013", "\u2014")
            for end in ("", "/tcp")
        ),
        ("ports", '"300-363"', range(300, 364)),
        ("ports", "300", range(300, 301)),
        ("ports", np.int64(300), range(300, 301)),
        ("trace", "here", os.path.abspath("here")),
        ("trace", "~/here", os.path.expanduser("~/here")),
        ("rails", " Auto", None),
        *(
            ("verbs_device", value, devices("mlx5_0", "mlx5_1"))
            for value in (
                *(
                    f"mlx5_0{between}mlx5_1"
                    for between in (",", ", ", " ", "\t", ";", "\r\n", ",,")
                ),
                *("mlx5_1,mlx5_0,", "=mlx5_0,mlx5_1", '"mlx5_0,mlx5_1"', "['mlx5_0', 'mlx5_1']"),
                *(["mlx5_0", " mlx5_1"], ("mlx5_0", "mlx5_1"), {"mlx5_0", "mlx5_1"}),
            )
        ),
        *(
            ("verbs_device", value, devices("mlx5_4", ("mlx5_5", 2), excludes=True))
            for value in (
                *("^mlx5_4,mlx5_5:2", "^=mlx5_4,mlx5_5:2", "^ mlx5_4, mlx5_5/2"),
                ["^mlx5_4", "^mlx5_5:2"],
            )
        ),
        ("verbs_mtu", np.int64(1024), 1024),
        ("verbs_traffic_class", "0x68", 104),
    ],
    ids=lambda value: str(value)[:20],
)
def test_values_are_read_as_people_write_them(name, value, expected):
    assert getattr(read_settings({name: value}, {}), name) == expected


@pytest.mark.parametrize("name", FIELDS)
def test_a_bad_keyword_is_refused_with_what_is_expected(name):
    for value in [*BAD[name], -(10**5000), np.array([1, 2]), ""]:
        with pytest.raises(rt.ConfigError, match=f"^{name} must be (an? |one of|non-empty|host:)"):
            rt.Endpoint(**{name: value})


@pytest.mark.parametrize("name", [name for name in FIELDS if name not in ANY_TEXT])
def test_a_bad_variable_is_refused_under_its_own_name(name):
    theirs = [variable for variable, setting in TENSORFLOW_VARIABLES.items() if setting == name]
    for variable, value in itertools.product([variable_of(name), *theirs], BAD[name]):
        with pytest.raises(rt.ConfigError, match=f"^{variable} must be .*, not '{value}'"):
            read_settings({}, {variable: str(value)})


@pytest.mark.parametrize("ports", [(300, 363), [300, 363], range(300, 364, 2), range(300, 300)])
def test_ports_that_may_not_mean_a_whole_range_are_refused(ports):
    with pytest.raises(rt.ConfigError, match="ports must be a port or a range"):
        read_settings({"ports": ports}, {})


def test_a_keyword_makes_a_bad_variable_harmless():
    assert read_settings({"timeout": 1}, {"RDMA_TRANSPORT_TIMEOUT": "soon"}).timeout == 1


def test_a_misspelt_keyword_is_refused_with_a_suggestion():
    with pytest.raises(
        rt.ConfigError, match="peer_timout is not a setting; did you mean peer_timeout"
    ):
        rt.Endpoint(peer_timout=1)


def test_a_misspelt_variable_is_warned_of_once(caplog):
    for _ in range(2):
        assert read_settings({}, {"RDMA_TRANSPORT_STALL_WARNIN": "1"}) == Settings()
    assert caplog.messages == [
        "RDMA_TRANSPORT_STALL_WARNIN is not a setting; did you mean RDMA_TRANSPORT_STALL_WARNING?"
    ]


def test_the_secret_is_never_shown():
    assert "hunter2" not in repr(read_settings({"secret": "hunter2"}, {}))
    for bad in (["hunter2"], "hunter2\ud800"):
        with pytest.raises(rt.ConfigError, match="secret must be non-empty text") as failure:
            rt.Endpoint(secret=bad)
        assert "hunter2" not in str(failure.value)


def test_efa_as_a_transport_points_to_ofi():
    with pytest.raises(rt.ConfigError, match=r"tcp \(ofi is the one for EFA .*\), not 'efa'"):
        read_settings({"transport": "efa"}, {})


def test_the_case_of_a_provider_is_ignored():
    assert read_settings({"ofi_provider": "EFA"}, {}).ofi_provider == "efa"
