"""Refuses a Keras that this package cannot train with."""

from rdma_transport import ConfigError


class UnsupportedError(ConfigError, ImportError):
    """A program that can do without this package catches ImportError."""


def check() -> None:
    try:
        import keras
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("keras", "tensorflow"):
            raise
        raise UnsupportedError(
            f"{error.name} is not installed: pip install 'rdma_transport[keras]'"
        ) from None
    if not keras.__version__.startswith("3."):
        raise UnsupportedError(f"rdma_transport.keras needs Keras 3, not {keras.__version__}")
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UnsupportedError(
            f"rdma_transport.keras does not work on Keras's {backend} backend. "
            "Set KERAS_BACKEND=tensorflow"
        )
