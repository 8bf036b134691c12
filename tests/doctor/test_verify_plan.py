"""What `--verify` would try on invented clusters, and how it reports them."""

import collections
import dataclasses
import ipaddress

import pytest

from rdma_transport._settings import read_settings
from rdma_transport.doctor._verify import plan, report


def found(**facts):
    return {"status": "ok", "text": "", "facts": facts}


def absent(why):
    return {"status": "absent", "text": why, "facts": {}}


def card(host, rail, gigabits=400):
    gid = ipaddress.IPv6Address(f"::ffff:198.18.{rail}.{host + 1}").packed.hex()
    return {"gigabits": gigabits, "text": "", "routes": [{"gid": gid, "roce": 2, "prefix": 120}]}


def member(host, rails=range(8), gpus=(), rails_allowed=8, **more_cards):
    """Card mlx5_N is on the Nth of `rails`."""
    cards = {f"mlx5_{index}:1": card(host, rail) for index, rail in enumerate(rails)}
    cards |= {f"{name}:1": it for name, it in more_cards.items()}
    devices = [{"bus": f"bus{it}", "ordinal": at, "name": "GPU"} for at, it in enumerate(gpus)]
    left_out = {"mlx5_9:1": "the port is not active"}
    return {
        "host": f"node{host}",
        "machine": "",
        "about": {"system": "Linux"},
        "verbs": found(cards=cards, rails=rails_allowed, left_out=left_out),
        "ofi": absent("no EFA device"),
        "GPU": found(devices=devices) if gpus else absent("no driver"),
    }


def plan_for(members, **settings):
    return plan.Plan(plan.hosts_of(dict(enumerate(members))), read_settings(settings, {}))


def tried(made):
    return [made.paths[number].name for number in made.jobs]


def untried(made):
    paths = [path for number, path in enumerate(made.paths) if number not in made.jobs]
    return {path.name: (path.status, path.detail) for path in paths}


def cluster(hosts):
    return [member(host, gpus=[gpu]) for host in range(hosts) for gpu in range(8)]


def test_a_lone_process_tries_each_card_and_each_gpu():
    made = plan_for([member(0, range(2), gpus=range(2))])
    assert tried(made) == [
        *("shm", "tcp", "verbs mlx5_0:1", "verbs mlx5_1:1", "verbs, 2 cards together"),
        *("GPU 0 staged, shm", "GPU 0 to 1, CUDA IPC", "GPU 1 to 0, CUDA IPC"),
        *("GPU 0 staged, tcp", "GPU 0 staged, verbs", "GPU 0, GPUDirect", "GPU 1, GPUDirect"),
    ]
    assert untried(made) == {
        "verbs mlx5_9:1": ("not run", "the port is not active"),
        "ofi": ("not run", "no EFA device"),
    }


def test_the_work_of_a_member_and_the_number_of_turns_do_not_grow_with_the_cluster():
    def cost(made):
        ends = collections.Counter(rank for pair in made.jobs.values() for rank, _ in pair)
        return max(ends.values()), len(made.turns(made.jobs))

    small, large = plan_for(cluster(2)), plan_for(cluster(64))
    assert cost(large) == cost(small)
    assert len(large.jobs) == 32 * len(small.jobs)
    for turn in large.turns(large.jobs):
        hosts = [host for number in turn for host in large.paths[number].hosts]
        assert len(set(hosts)) == len(hosts)


def test_a_gpu_is_tried_by_a_member_that_sees_it():
    made = plan_for(cluster(2))
    (number,) = [it for it in made.jobs if made.paths[it].name == "GPU 5, GPUDirect"]
    ends = [(rank, job["peer"], job["settings"]["cuda_device"]) for rank, job in made.jobs[number]]
    assert ends == [(5, 13, 0), (13, 5, 0)]


def test_cards_are_paired_by_subnet_and_one_without_a_partner_goes_by_loopback():
    made = plan_for([member(0, [0, 1]), member(1, [1, 0], slow=card(1, 7, 25))])
    paths = [made.paths[number] for number in made.jobs]
    assert [(it.name, *it.hosts) for it in paths if it.name.startswith("verbs")] == [
        ("verbs mlx5_0:1 to mlx5_1:1", "node0", "node1"),
        ("verbs mlx5_1:1 to mlx5_0:1", "node0", "node1"),
        ("verbs slow:1", "node1"),
        ("verbs, 2 cards together", "node0", "node1"),
    ]


def test_cards_that_a_link_may_not_use_together_are_not_run_together():
    status, why = untried(plan_for([member(0, rails_allowed=1)]))["verbs, cards together"]
    assert status == "not run"
    assert "ulimit -l" in why


@pytest.mark.parametrize(
    ("settings", "kind"),
    [({"transport": "ofi"}, "ofi"), ({"ofi_provider": "tpc"}, "ofi"), ({"gpudirect": True}, "GPU")],
)
def test_what_the_settings_ask_for_and_the_host_lacks_is_a_failure(settings, kind):
    assert untried(plan_for([member(0)]))[kind][0] == "not run"
    assert untried(plan_for([member(0)], **settings))[kind][0] == "failed"


def test_the_text_of_a_large_cluster_has_the_slowest_of_each_path_and_every_failure():
    hosts = plan.hosts_of({host: member(host) for host in range(100)})
    paths = [
        plan.Path("verbs mlx5_0:1", [f"node{it}", "x"], "ok", "", [], 40e9 + it * 1e6, 50e9)
        for it in range(100)
    ]
    paths[7].bytes_per_second = 5e9
    paths[8] = plan.Path("verbs mlx5_0:1", ["node8", "x"], "failed", "wrong bytes arrived")
    paths.append(plan.Path("verbs rxe0:1", ["node0"], "ok", "", [], 1e7, 1.25e9, emulated=True))
    whole = {"healthy": False, "seconds": 20, "hosts": list(map(report.describe_host, hosts))}
    text = report.as_text(whole | {"paths": list(map(dataclasses.asdict, paths))})
    assert text.splitlines()[-6:] == [
        "  ok       verbs mlx5_0:1 (node7 - x, the slowest of 99): 5 GB/s, 10% of 400 Gb/s",
        "  FAILED   verbs mlx5_0:1 (node8 - x)",
        "           wrong bytes arrived",
        "  ok       verbs rxe0:1 (node0): 0.01 GB/s, 0.8% of 10 Gb/s, loopback, emulated",
        "",
        "FAILED: 100 ok, 1 failed and 0 not run, in 20 s.",
    ]
    assert text.count("Linux") == 1
