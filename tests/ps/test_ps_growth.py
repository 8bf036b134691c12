"""The coordinator's work for one message does not grow with the number of workers."""

import sys

import pytest
from training import Job, constant, initial, results, start

from rdma_transport import ps
from rdma_transport.ps import _messages
from rdma_transport.ps._coordinator import Coordinator

STEPS = 4


def lines_per_push(endpoint, monkeypatch, workers, options):
    """Lines of Python that the coordinator runs while the workers train.

    It is given one message at a time, as when they come far apart, which is the worst case.
    """
    lines, counting, held = 0, False, []
    run, ended_within = Coordinator.run, _messages.ended_within

    def count(frame, event, argument):
        nonlocal lines
        lines += counting and event == "line"
        return count

    def run_counted(coordinator):
        sys.settrace(count)
        run(coordinator)

    def one_at_a_time(queue, seconds):
        if sys.gettrace() is not count:
            return ended_within(queue, seconds)
        while not held:
            held.extend(ended_within(queue, 60))
        return [held.pop(0)]

    def train(worker):
        for _ in range(STEPS):
            worker.step(constant(params, 1))

    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "run", run_counted)
        patch.setattr(_messages, "ended_within", one_at_a_time)
        job, params = Job(endpoint, 1, workers, "tcp", timeout=100), initial()
        serving = job.serve(ps.SGD(), **options)
        team = [ps.Worker(job.worker(index)) for index in range(workers)]
        results([start(worker.init, params) for worker in team])
        counting = True
        results([start(train, worker) for worker in team])
        counting = False
        for worker in team:
            worker.close()
        results(serving)
    return lines / (workers * STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sync"},
        {"mode": "sync", "min_workers": 1, "grace": 100},
        {"mode": "async"},
        {"mode": "bounded", "staleness": 0},
        {"mode": "bounded", "staleness": 1, "min_workers": 1, "grace": 100},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_ten_times_the_workers_cost_no_more_for_each_push(endpoint, monkeypatch, options):
    few, many = (lines_per_push(endpoint, monkeypatch, workers, options) for workers in (4, 40))
    print(f"lines for each push: {few:.0f} with 4 workers, {many:.0f} with 40")
    assert 0 < many < 1.25 * few
