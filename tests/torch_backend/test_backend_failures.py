import signal

import pytest

pytestmark = [pytest.mark.framework, pytest.mark.slow]


def test_ranks_that_disagree_all_get_an_error_and_go_on(ranks):
    ranks("failure_scenarios.disagreements", 3)


def test_time_outs_are_honoured_and_name_the_rank(ranks):
    ranks("failure_scenarios.time_outs", 2)


def test_a_rank_that_never_starts_is_named(ranks):
    ranks("failure_scenarios.an_absent_rank", 1)


def test_aborting_a_group_ends_its_work_on_every_rank(ranks):
    ranks("failure_scenarios.an_aborted_group", 2)


def test_aborting_a_group_from_another_thread_ends_a_blocking_call(ranks):
    ranks("failure_scenarios.aborted_by_a_watchdog", 2)


@pytest.mark.parametrize("moment", ["between steps", "in backward"])
def test_killing_a_rank_in_ddp_gives_the_others_an_exception_that_names_it(ranks, moment):
    ranks("failure_scenarios.death_in_ddp", 3, moment, statuses=[0, 0, -signal.SIGKILL])
