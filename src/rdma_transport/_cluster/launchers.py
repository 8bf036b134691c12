"""What the launcher's environment says about this process's place in its job."""

import contextlib
import os
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from rdma_transport._addresses import Address, credentials, parse_address
from rdma_transport._cluster import slurm
from rdma_transport._cluster.layout import read_index
from rdma_transport._errors import ConfigError

Environment = Mapping[str, str]

# Below the ports that Linux gives to outgoing connections.
_DERIVED_PORTS = range(20000, 32000)
# From here up, step ids stand for the batch script, the interactive shell and the like.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    # Tells this job from others that use the same host or port.
    job: str = ""
    one_host: bool = False
    # Where rank 0 may listen.
    root: Address | None = None
    # Where torch's store is, and whether torchrun itself serves it.
    master: Address | None = None
    master_is_served: bool = False


def _get(environment: Environment, *names: str) -> str:
    return next((text for name in names if (text := environment.get(name, "").strip())), "")


def _require_together(environment: Environment, first: str, second: str) -> None:
    for present, missing in ((first, second), (second, first)):
        if _get(environment, present) and not _get(environment, missing):
            raise ConfigError(f"{present} is set, but {missing} is not")


def _place(environment: Environment, rank_name: str, size_name: str) -> tuple[int, int]:
    _require_together(environment, rank_name, size_name)
    if not _get(environment, rank_name):
        raise ConfigError(f"a launcher started this process, but left out {rank_name}")
    rank = read_index(environment[rank_name], rank_name)
    size = read_index(environment[size_name], size_name)
    if rank >= size:
        raise ConfigError(f"{rank_name} is {rank}, which is not below {size_name} ({size})")
    return rank, size


def _torchrun(environment: Environment) -> Launch | None:
    # RANK is too common a word to mean a launcher by itself.
    if not _get(environment, "WORLD_SIZE") and not (
        _get(environment, "RANK") and _get(environment, "MASTER_ADDR")
    ):
        return None
    # Job scripts often export WORLD_SIZE and leave the rank to srun or mpirun.
    if not _get(environment, "RANK") and (_mpi(environment) or _get(environment, "SLURM_JOB_ID")):
        return None
    rank, size = _place(environment, "RANK", "WORLD_SIZE")
    _require_together(environment, "MASTER_ADDR", "MASTER_PORT")
    host, port = _get(environment, "MASTER_ADDR"), _get(environment, "MASTER_PORT")
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return Launch(
        "torchrun",
        rank,
        size,
        # Not the count of restarts too: each host's agent counts only its own.
        job=_get(environment, "TORCHELASTIC_RUN_ID"),
        master=parse_address(f"{host}:{port}", "MASTER_ADDR:MASTER_PORT") if host else None,
        master_is_served=_get(environment, "TORCHELASTIC_USE_AGENT_STORE").lower() in ("true", "1"),
    )


def _open_mpi(environment: Environment) -> Launch | None:
    if not _get(environment, "OMPI_COMM_WORLD_SIZE"):
        return None
    rank, size = _place(environment, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    job = _get(environment, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    one_host = bool(job) and _get(environment, "OMPI_COMM_WORLD_LOCAL_SIZE") == str(size)
    return Launch("Open MPI", rank, size, job, one_host)


def _hydra_proxy(environment: Environment) -> str:
    """MPICH names its job only over PMI, but on one host its proxy is as good a name."""
    if port := _get(environment, "PMI_PORT"):
        return port
    with contextlib.suppress(OSError, ValueError):
        descriptor = int(_get(environment, "PMI_FD"))
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
            return str(credentials(connection).process)
    return str(os.getppid())


def _mpich(environment: Environment) -> Launch | None:
    # srun --mpi=pmi2 sets PMI_RANK too, but not this.
    if not _get(environment, "PMI_SIZE") or (
        not _get(environment, "MPI_LOCALNRANKS") and _get(environment, "SLURM_STEP_NUM_TASKS")
    ):
        return None
    rank, size = _place(environment, "PMI_RANK", "PMI_SIZE")
    one_host = _get(environment, "MPI_LOCALNRANKS") == str(size)
    return Launch("MPICH", rank, size, _hydra_proxy(environment) if one_host else "", one_host)


def _mpi(environment: Environment) -> Launch | None:
    return _open_mpi(environment) or _mpich(environment)


def _srun(environment: Environment) -> Launch | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, yet it is a single process.
    step = _get(environment, "SLURM_STEP_ID", "SLURM_STEPID")
    nodes = _get(environment, "SLURM_STEP_NODELIST")
    if (
        not (step or nodes)
        or step.startswith("-")
        or (step.isdigit() and int(step) >= _SPECIAL_STEPS)
    ):
        return None
    tasks = "SLURM_STEP_NUM_TASKS" if _get(environment, "SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    rank, size = _place(environment, "SLURM_PROCID", tasks)
    job = f"{_get(environment, 'SLURM_JOB_ID', 'SLURM_JOBID')}.{step}"
    role = "SLURM_STEP_NODELIST" if nodes else "SLURM_JOB_NODELIST"
    nodes = nodes or _get(environment, "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if not nodes:
        return Launch("srun", rank, size, job)
    hosts = slurm.hosts(nodes, role)
    port = _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]
    root = Address(next(hosts).lower(), port)
    return Launch("srun", rank, size, job, one_host=next(hosts, None) is None, root=root)


def detect(environment: Environment = os.environ) -> Launch | None:
    """The innermost launcher wins, as `srun torchrun` leaves Slurm's variables set."""
    return _torchrun(environment) or _mpi(environment) or _srun(environment)
