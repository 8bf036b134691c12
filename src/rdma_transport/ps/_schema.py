"""What a job trains, as workers, servers and checkpoints tell each other of it."""

from typing import Any, TypedDict

from rdma_transport.ps import _layout
from rdma_transport.ps._layout import Model, Names


class Schema(TypedDict):
    # The tensors of which each worker has a copy.
    model: Model
    # Each one's rows, width, standard deviation and seed.
    tables: dict[str, list[Any]]
    # For a torch module, which tensor each key of its state dict is.
    keys: dict[str, str] | None


def names_of(schema: Schema) -> Names:
    return Names(schema["model"], schema["tables"])


def differences(ours: Schema, theirs: Schema, us: str, them: str) -> str:
    """Empty if they are alike. Initial values do not count, and so neither does a table's seed."""

    def entries(schema: Schema) -> Model:
        tables = {name: ["a table of float32", it[:2]] for name, it in schema["tables"].items()}
        return {**schema["model"], **tables}

    return _layout.differences(entries(ours), entries(theirs), us, them)
