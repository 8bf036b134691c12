"""The command line."""

import pytest

from rdma_transport.softroce import _options, main


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "no command given"),
        ("--", "no command given"),
        ("--hosts 3 -- true", "invalid choice"),
        ("--host 2 -- true", "unrecognized arguments: --host"),
        ("--nics 0 -- true", "--nics: '0' is not a number from 1 to 8"),
        ("--nics 9 -- true", "--nics: '9' is not a number from 1 to 8"),
        ("--check --load-on eth0 --nics 2", "--nics and --mtu need guests"),
        ("--mtu 100 -- true", "from 576 to 9216"),
        ("--mtu 1500, -- true", "from 576 to 9216"),
        ("--mtu 1500,4200 -- true", "--mtu has 2 values, but --hosts is 1"),
        ("--memory 2 -- true", "such as 512M or 2G"),
        ("--memory 16M -- true", "at least 256M"),
        ("--cpus 0 -- true", "from 1 to 64"),
        ("--timeout 0 -- true", "positive number of seconds"),
        ("--timeout nan -- true", "positive number of seconds"),
        ("--timeout soon -- true", "positive number of seconds"),
        ("--env NAME -- true", "NAME=VALUE"),
        ("--env A;B=1 -- true", "NAME=VALUE"),
        ("--out /dev/null -- true", "not a folder"),
        ("--check --load-on ../eth0", "not the name of a network interface"),
        ("--check --load-on eth0 --hosts 2", "need guests"),
    ],
)
def test_bad_arguments_are_explained(arguments, complaint, capsys):
    assert main(arguments.split()) == 2
    assert complaint in capsys.readouterr().err


def test_everything_after_the_separator_belongs_to_the_command():
    options = _options.parse(["--", "pytest", "--hosts", "2", "--", "a b"])
    assert options.command == ["pytest", "--hosts", "2", "--", "a b"]
    assert options.hosts == 1


@pytest.mark.parametrize(
    ("flags", "mtus"),
    [([], [4200, 4200]), (["--mtu", "1500"], [1500, 1500]), (["--mtu=1500,9000"], [1500, 9000])],
)
def test_every_guest_gets_an_mtu(flags, mtus):
    assert _options.parse(["--hosts", "2", *flags, "--", "true"]).mtus == mtus


def test_help_succeeds(capsys):
    assert main(["--help"]) == 0
    assert "--load-on NETDEV" in capsys.readouterr().out
