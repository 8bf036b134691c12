"""A one-sided tensor transport for Ray: `register()`, then `tensor_transport="rdma"`."""

try:
    from rdma_transport.ray._transport import register
except ImportError as error:
    raise ImportError(
        f"rdma_transport.ray needs torch and Ray 2.61 or later ({error}): "
        "pip install 'rdma_transport[ray]'",
        name=error.name,
    ) from error

__all__ = ["register"]
