import pytest

pytestmark = [pytest.mark.framework, pytest.mark.slow]


@pytest.mark.parametrize(
    "scenario",
    [
        "any_mesh_to_any_other",
        "fsdp2_over_tensor_parallel",
        "autograd_is_told_of_a_fetch",
        "what_is_no_box_is_refused",
        "ranks_of_the_example_end_on_one_step",
    ],
)
def test_dtensors_are_resharded(ranks, scenario):
    ranks(f"publishing_scenarios.{scenario}", 4)
