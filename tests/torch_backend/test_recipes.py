import pytest

pytestmark = [pytest.mark.framework, pytest.mark.slow, pytest.mark.timeout(200)]

# The functions of recipes.py, and their numbers of ranks.
RECIPES = {
    "compiled_ddp": 2,
    "compiled_collectives": 2,
    "async_save": 2,
    "broadcast_from_rank0": 2,
    "device_id": 2,
    "profiler_events": 2,
    "tensor_parallel_with_fsdp2": 4,
    "hsdp": 4,
    "zero": 3,
    "communication_hooks": 2,
    "post_local_sgd": 4,
    "join": 3,
    "ddp_options": 2,
    "dtensor_redistribution": 3,
    "autograd_collectives": 2,
    "small_dtypes": 2,
    "groups": 4,
    "accelerate": 2,
    "trainer": 2,
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_the_values_that_it_gives_on_gloo(ranks_beside_gloo, recipe):
    ranks_beside_gloo("recipes.compare", RECIPES[recipe], recipe)


@pytest.mark.parametrize("pair", ["cpu:rdma,cuda:gloo", "cpu:gloo,cuda:rdma"])
def test_a_pair_keeps_both_halves_or_is_refused(ranks_beside_gloo, pair):
    ranks_beside_gloo("pair_scenarios.both_halves", 3, pair)
