import pytest

pytestmark = [pytest.mark.framework, pytest.mark.slow]


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("scenario", ["every_collective", "every_operation_and_dtype"])
def test_collectives_give_the_right_values(ranks, scenario, size):
    ranks(f"value_scenarios.{scenario}", size)


@pytest.mark.parametrize("size", [2, 3])
def test_sends_and_receives_with_tags_batches_and_strides(ranks, size):
    ranks("value_scenarios.sends_and_receives", size)


def test_subgroups_share_the_links_and_run_at_once(ranks):
    ranks("value_scenarios.subgroups", 4)


def test_asynchronous_calls_keep_their_order_and_callbacks_may_wait_for_more(ranks):
    ranks("value_scenarios.work_in_flight", 3)


def test_work_whose_handle_is_dropped_is_finished(ranks):
    ranks("value_scenarios.dropped_work", 2)


def test_stats_and_the_profiler_see_the_backend(ranks):
    ranks("value_scenarios.seen_from_outside", 2)


def test_a_group_can_be_destroyed_and_made_again_on_the_same_store(ranks):
    ranks("value_scenarios.a_second_world", 3)


def test_wrappers_that_stand_for_a_value_are_taken_and_the_rest_refused(ranks):
    ranks("value_scenarios.wrapped_tensors", 2)


def test_tensors_cannot_be_resized_until_their_work_has_ended(ranks):
    ranks("value_scenarios.held_during_work", 2)


def test_autograd_is_told_of_the_writes_that_gloo_tells_it_of(ranks):
    ranks("value_scenarios.versions_as_with_gloo", 2)
