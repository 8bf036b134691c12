"""Rank 0 plans, gives out the work and judges it. The members talk to it over tcp."""

import collections
import contextlib
import dataclasses
import json
import time
from collections.abc import Iterable
from typing import Any

import rdma_transport as rt
from rdma_transport._settings import Settings
from rdma_transport.doctor import _host, _pairs
from rdma_transport.doctor._finding import Finding, warnings_as
from rdma_transport.doctor._verify import survey
from rdma_transport.doctor._verify.checks import SIZES
from rdma_transport.doctor._verify.children import Outcome, failed
from rdma_transport.doctor._verify.member import Member
from rdma_transport.doctor._verify.plan import Host, Job, Path, Plan, hosts_of
from rdma_transport.doctor._verify.report import Report, describe_host

# By when each stage ends, as a part of the time limit, which starts once the members are there.
_CHECKED, _MEASURED = 0.72, 0.93
# The parts of it that a survey and one measurement may take, and by which an answer may be late.
_SURVEY, _TURN, _GRACE = 0.25, 0.1, 0.03


class _Clock:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.start = time.monotonic()

    def at(self, part: float) -> float:
        return self.start + part * self.limit

    def until(self, part: float) -> float:
        return max(self.at(part) - time.monotonic(), 0.001)


def _send(scope: rt.Scope, key: str, value: object, rank: int) -> None:
    """If the member is lost, the next receive from it says so."""
    with contextlib.suppress(rt.TransportError):
        scope.isend(key, json.dumps(value).encode(), rank)


def _decode(receive: rt.Transfer, seconds: float) -> Any:
    return json.loads(rt.wait_all([receive], max(seconds, 0))[0].tobytes())


def _serve(endpoint: rt.Endpoint, member: Member, mine: survey.Survey, limit: float) -> None:
    if absent := _pairs.call_the_roll(endpoint, [0], limit, verifies=True):
        endpoint.close(_GRACE * limit)
        raise rt.TransportError(absent[0])
    _send(endpoint, "answer", mine, 0)
    # Rank 0 may take the limit once for the other members, and once for its work.
    while order := _decode(endpoint.irecv("order", 0), 2 * limit):
        _send(endpoint, "answer", member.obey(*order), 0)


class _Coordinator:
    def __init__(self, endpoint: rt.Endpoint, member: Member, limit: float) -> None:
        """Waits for the other members."""
        self._endpoint = endpoint
        self._member = member
        self._lost = _pairs.call_the_roll(endpoint, range(1, endpoint.size), limit, verifies=True)
        self._clock = _Clock(limit)

    def _gather(self, ranks: Iterable[int], deadline: float) -> dict[int, Any]:
        others = [rank for rank in ranks if rank and rank not in self._lost]
        answers, started = {}, time.monotonic()
        for rank, receive in [(it, self._endpoint.irecv("answer", it)) for it in others]:
            try:
                answers[rank] = _decode(receive, deadline - time.monotonic())
            except rt.TransportError as error:
                self._lost[rank] = _pairs.why_absent(error, time.monotonic() - started)
        return answers

    def _order(
        self, task: str, plan: Plan, numbers: Iterable[int], seconds: float
    ) -> dict[int, list[Outcome]]:
        """The outcomes of both ends of those paths, the leader's first."""
        deadline = time.monotonic() + seconds + _GRACE * self._clock.limit
        jobs = collections.defaultdict[int, list[Job]](list)
        outcomes = {number: [failed("its member gave no answer")] * 2 for number in numbers}
        for number in outcomes:
            for rank, job in plan.jobs[number]:
                jobs[rank].append(job)
        for rank in jobs.keys() - {0}:
            _send(self._endpoint, "order", [task, jobs[rank], seconds], rank)
        answers = {0: self._member.obey(task, jobs[0], seconds)} | self._gather(jobs, deadline)
        for rank, answer in answers.items():
            for job, outcome in zip(jobs[rank], answer, strict=True):
                outcomes[job["path"]][not job["leads"]] = outcome
        return outcomes

    def run(self, mine: survey.Survey, settings: Settings) -> tuple[list[Host], list[Path]]:
        clock, endpoint = self._clock, self._endpoint
        hosts = hosts_of({0: mine} | self._gather(range(endpoint.size), clock.at(_SURVEY)))
        plan = Plan(hosts, settings)
        passed = []
        for number, ends in self._order("check", plan, plan.jobs, clock.until(_CHECKED)).items():
            if _judge(plan, number, ends, settings):
                _summarise(plan.paths[number], [it["facts"] for it in ends])
                passed.append(number)
        # Unlike the checks, measurements have their hosts to themselves.
        for turn in plan.turns(passed):
            if clock.until(_MEASURED) < _TURN * clock.limit:
                for number in turn:
                    plan.paths[number].notes.append("no time was left to measure it")
                continue
            for number, ends in self._order("measure", plan, turn, _TURN * clock.limit).items():
                if _judge(plan, number, ends, settings):
                    _note_rate(plan, number, ends[0]["facts"])
        for rank in range(1, endpoint.size):
            _send(endpoint, "order", None, rank)
        lost = [
            Path(f"member {endpoint.members[rank]}", [], "failed", why)
            for rank, why in sorted(self._lost.items())
        ]
        return hosts, plan.paths + lost


def _judge(plan: Plan, number: int, ends: list[Outcome], settings: Settings) -> bool:
    """Whether both ends passed. If not, the path gets the cause rather than its effects."""
    path, hosts = plan.paths[number], plan.hosts[number]
    path.notes = list(dict.fromkeys([*path.notes, *(it for end in ends for it in end["warnings"])]))
    for status in ("failed", "absent", "abandoned"):
        causes = [
            end["text"] if hosts[0] is hosts[1] else f"on {host.name}, {end['text']}"
            for host, end in zip(hosts, ends, strict=True)
            if end["status"] == status
        ]
        if causes:
            gpu_path = plan.jobs[number][0][1]["gpu_path"]
            asked = {"ipc": settings.cuda_ipc, "gpudirect": settings.gpudirect}.get(gpu_path)
            path.status = "not run" if status == "absent" and not asked else "failed"
            path.detail = "\n".join(dict.fromkeys(causes))
            if "(RDMA_TRANSPORT_PORTS) is free" in path.detail:
                path.notes.append("--verify needs two more ports for each path that it tries")
            return False
    path.status = "ok"
    return True


def _summarise(path: Path, ends: list[dict[str, int]]) -> None:
    transfers, cut_short = (sum(end[it] for end in ends) for it in ("transfers", "cut_short"))
    largest = ends[0]["largest"]
    path.detail = f"{transfers} transfers of 0 to {largest} bytes, and {cut_short} cut short"
    if largest < SIZES[-1]:
        path.notes.append("larger sizes need a longer --timeout, since sizes get a quarter of it")


def _note_rate(plan: Plan, number: int, facts: dict[str, Any]) -> None:
    path = plan.paths[number]
    path.bytes_per_second = facts["bytes_per_second"]
    settings = plan.jobs[number][0][1]["settings"]
    if settings["transport"] not in ("verbs", "ofi"):
        return
    known = plan.hosts[number][0].cards(settings["transport"])
    by_device = {
        name.partition(":")[0]: known[name] for name in settings.get("verbs_device", known)
    }
    devices = [device.removesuffix("-rdm") for device in facts["devices"]]
    cards = [by_device[device] for device in devices if device in by_device]
    path.port_bytes_per_second = sum(card["gigabits"] for card in cards) * 1e9 / 8 or None
    path.emulated = any(card["emulated"] for card in cards)
    if cards and "verbs_device" not in settings:
        path.detail += f", on {', '.join(devices)}"


def _report(hosts: list[Host], paths: list[Path], findings: list[Finding], start: float) -> Report:
    paths += [Path(it.check, [], "failed", it.summary) for it in findings if it.status == "problem"]
    return {
        "version": rt.__version__,
        "healthy": all(path.status != "failed" for path in paths),
        "seconds": time.monotonic() - start,
        **{it.check: it.summary for it in findings if it.status == "ok"},
        "hosts": list(map(describe_host, hosts)),
        "paths": list(map(dataclasses.asdict, paths)),
    }


def verify(limit: float) -> Report | None:
    """None on the members whose results rank 0 reports."""
    start = time.monotonic()
    settings, findings = _host.check_settings()
    findings.append(_host.check_launcher())
    mine = survey.take(settings, start + _SURVEY * limit)
    hosts, paths = hosts_of({0: mine}), list[Path]()
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings_as("log", "note"))
        try:
            endpoint = rt.Endpoint(transport="tcp", connect_timeout=limit, stall_warning=2 * limit)
            stack.callback(endpoint.close, 0)
            member = stack.enter_context(contextlib.closing(Member(endpoint)))
            if endpoint.rank:
                _serve(endpoint, member, mine, limit)
                return None
            hosts, paths = _Coordinator(endpoint, member, limit).run(mine, settings)
            endpoint.close(_GRACE * limit)
        except rt.TransportError as error:
            if all(str(error) != it.summary for it in findings):
                notes = ["--timeout waits longer"] * isinstance(error, rt.TransferTimeoutError)
                paths.append(Path("check-in", [], "failed", str(error), notes))
    return _report(hosts, paths, findings, start)
