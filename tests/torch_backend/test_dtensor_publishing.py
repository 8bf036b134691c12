import pytest

pytestmark = [pytest.mark.framework, pytest.mark.slow]


@pytest.mark.parametrize(
    "scenario",
    [
        "any_mesh_to_any_other",
        "fsdp2_over_tensor_parallel",
        "autograd_is_told_of_a_fetch",
        "what_is_no_box_is_refused",
    ],
)
def test_dtensors_are_resharded(ranks, scenario):
    ranks(f"publishing_scenarios.{scenario}", 4)
