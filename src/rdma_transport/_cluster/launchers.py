"""What the launcher's environment says about this process's place in its job."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rdma_transport._addresses import Address, parse_address
from rdma_transport._cluster import ancestors, slurm
from rdma_transport._cluster.layout import read_index
from rdma_transport._errors import ConfigError, warn_once

Environment = Mapping[str, str]

# From here up, step ids stand for the batch script, the interactive shell and the like.
_SPECIAL_STEPS = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    launcher: str
    rank: int
    size: int
    # Tells this job from others that use the same host or port.
    job: str = ""
    # How many of the job's processes are on this host; 0 if that is not known.
    local_size: int = 0
    # The host of rank 0, where it may listen.
    root_host: str = ""
    # Where torch's store is, and whether torchrun itself serves it.
    master: Address | None = None
    master_is_served: bool = False
    # If not, `size` is only a lower bound.
    size_is_known: bool = True

    @property
    def one_host(self) -> bool:
        return bool(self.job) and self.local_size >= self.size

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.size}{'' if self.size_is_known else ' or more'}"


@dataclass(frozen=True)
class _Variables:
    """The names that one launcher uses. Of several in a field, the first that is set counts."""

    launcher: str
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    nodes: str = ""
    job: str = ""
    # Must be set too, where other launchers use the same names for the rank or the size.
    sign: str = ""


_PMI = _Variables(
    "MPICH",
    rank="PMI_RANK PMI_ID",
    size="PMI_SIZE MPIRUN_NPROCS",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    job="PMI_PORT",
)
_PMIX = _Variables("PMIx", rank="PMIX_RANK", job="PMIX_NAMESPACE")
_SRUN = _Variables(
    "srun",
    rank="SLURM_PROCID",
    size="SLURM_STEP_NUM_TASKS SLURM_NTASKS",
    local_rank="SLURM_LOCALID",
)
# Innermost first. Those above srun may start their daemons with it; srun may set those below it.
_LAUNCHERS = (
    _Variables(
        "Open MPI",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
        local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
        job="PMIX_NAMESPACE OMPI_MCA_ess_base_jobid",
    ),
    _Variables(
        "MVAPICH",
        rank="MV2_COMM_WORLD_RANK",
        size="MV2_COMM_WORLD_SIZE",
        local_rank="MV2_COMM_WORLD_LOCAL_RANK MVP_COMM_WORLD_LOCAL_RANK",
        local_size="MV2_COMM_WORLD_LOCAL_SIZE",
        job="MPIRUN_ID",
    ),
    replace(_PMI, launcher="Intel MPI", job="I_MPI_HYDRA_UUID", sign="I_MPI_HYDRA_UUID"),
    replace(_PMI, sign="MPI_LOCALNRANKS MPIRUN_NPROCS"),
    _Variables(
        "jsrun",
        rank="JSM_NAMESPACE_RANK",
        size="JSM_NAMESPACE_SIZE",
        local_rank="JSM_NAMESPACE_LOCAL_RANK",
        local_size="JSM_NAMESPACE_LOCAL_SIZE",
        job="PMIX_NAMESPACE",
    ),
    _Variables(
        "horovodrun",
        rank="HOROVOD_RANK",
        size="HOROVOD_SIZE",
        local_rank="HOROVOD_LOCAL_RANK",
        local_size="HOROVOD_LOCAL_SIZE",
        job="HOROVOD_GLOO_RENDEZVOUS_PORT",
    ),
    replace(_PMIX, launcher="prun", sign="PRTE_LAUNCHED"),
    _Variables(
        "Flux",
        rank="FLUX_TASK_RANK",
        size="FLUX_JOB_SIZE",
        local_rank="FLUX_TASK_LOCAL_ID",
        nodes="FLUX_JOB_NNODES",
        job="FLUX_JOB_ID",
        sign="FLUX_TASK_RANK",
    ),
    _SRUN,
    _Variables(
        "PALS",
        rank="PALS_RANKID",
        size="PMI_SIZE",
        local_rank="PALS_LOCAL_RANKID",
        local_size="PALS_LOCAL_SIZE",
        job="PALS_APID",
        sign="PALS_RANKID",
    ),
    _Variables("aprun", rank="ALPS_APP_PE", job="ALPS_APP_ID"),
    _PMI,
    _PMIX,
)
_TORCHRUN = _Variables("torchrun", rank="RANK", size="WORLD_SIZE", local_rank="LOCAL_RANK")
# Each variable that holds a local rank, with the one that holds the local size.
LOCAL_RANKS = {
    _TORCHRUN.local_rank: "LOCAL_WORLD_SIZE",
    **{name: it.local_size for it in _LAUNCHERS for name in it.local_rank.split()},
}


# ---- Reading one launcher's variables ----


def _first_set(environment: Environment, names: str) -> str:
    return next((name for name in names.split() if environment.get(name, "").strip()), "")


def _get(environment: Environment, names: str) -> str:
    return environment.get(_first_set(environment, names), "").strip()


def _require_together(environment: Environment, first: str, second: str) -> None:
    for present, missing in ((first, second), (second, first)):
        if _get(environment, present) and not _get(environment, missing):
            raise ConfigError(f"{present} is set, but {missing} is not")


def _read(environment: Environment, names: _Variables) -> Launch:
    rank_name, size_name = _first_set(environment, names.rank), _first_set(environment, names.size)
    if not rank_name:
        missing = names.rank.split()[0]
        raise ConfigError(
            f"{size_name} is set, but {missing} is not"
            if size_name
            else f"a launcher started this process, but left out {missing}"
        )
    rank = read_index(environment[rank_name], rank_name)
    local_name = _first_set(environment, names.local_size)
    local_size = read_index(environment[local_name], local_name) if local_name else 0
    size = read_index(environment[size_name], size_name) if size_name else max(rank + 1, local_size)
    if rank >= size:
        raise ConfigError(f"{rank_name} is {rank}, which is not below {size_name} ({size})")
    if _get(environment, names.nodes) == "1":
        local_size = size
    job = _get(environment, names.job)
    if not job and local_name == _PMI.local_size:
        job = _hydra_proxy()
    return Launch(names.launcher, rank, size, job, local_size, size_is_known=bool(size_name))


def _hydra_proxy() -> str:
    """MPICH names its job only over PMI, but on one host its proxy is as good a name.

    The proxy is the nearest ancestor that was not itself started as a rank. PMI_FD leads to it too,
    but a wrapper may have closed that.
    """
    for pid in ancestors.upward_from(os.getppid()):
        entries = ancestors.read(pid, "environ")
        if entries and not any(entry.startswith(f"{_PMI.local_size}=") for entry in entries):
            return str(pid)
    return "outside this process namespace"


def _master(environment: Environment) -> Address | None:
    _require_together(environment, "MASTER_ADDR", "MASTER_PORT")
    host, port = _get(environment, "MASTER_ADDR"), _get(environment, "MASTER_PORT")
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return parse_address(f"{host}:{port}", "MASTER_ADDR:MASTER_PORT") if host else None


def _with_master(launch: Launch, environment: Environment) -> Launch:
    return replace(
        launch,
        # Not the count of restarts too: each host's agent counts only its own.
        job=_get(environment, "TORCHELASTIC_RUN_ID"),
        master=_master(environment),
        master_is_served=_get(environment, "TORCHELASTIC_USE_AGENT_STORE").lower() in ("true", "1"),
    )


def _step(environment: Environment) -> str:
    return _get(environment, "SLURM_STEP_ID SLURM_STEPID")


def _srun(environment: Environment) -> Launch:
    job = f"{_get(environment, 'SLURM_JOB_ID SLURM_JOBID')}.{_step(environment)}"
    launch = replace(_read(environment, _SRUN), job=job)
    role = _first_set(environment, "SLURM_STEP_NODELIST SLURM_JOB_NODELIST SLURM_NODELIST")
    if not role:
        return launch
    hosts = slurm.hosts(environment[role], role)
    next(hosts)
    if next(hosts, None) is None:
        launch = replace(launch, local_size=launch.size)
    first = slurm.first_host(environment[role], role, environment)
    # With --distribution=arbitrary, only rank 0 itself knows that it is elsewhere.
    if launch.rank == 0 and _get(environment, "SLURMD_NODENAME") not in ("", first):
        return launch
    return replace(launch, root_host=first.lower())


def _step_is_interactive(environment: Environment) -> bool:
    step = _step(environment)
    if step.startswith("-") or (step.isdecimal() and int(step) >= _SPECIAL_STEPS):
        return True
    return (
        bool(_get(environment, "SLURM_PTY_PORT"))
        and _get(environment, _SRUN.rank) == "0"
        and _get(environment, _SRUN.size) != "1"
        and slurm.typed_at_a_prompt(_get(environment, "SLURM_TASK_PID"))
    )


def _present(environment: Environment) -> Iterator[_Variables]:
    """The launchers that have left their variables, innermost first, without torchrun."""
    for names in _LAUNCHERS:
        if names is not _SRUN:
            signed = not names.sign or _get(environment, names.sign)
            if signed and _get(environment, f"{names.rank} {names.size}"):
                yield names
        # A batch script has SLURM_PROCID and SLURM_NTASKS too, but no step.
        elif _step(environment) or _get(environment, "SLURM_STEP_NODELIST"):
            if not _step_is_interactive(environment):
                yield names
            return


def _launch(environment: Environment, names: _Variables) -> Launch:
    if names is _TORCHRUN:
        _require_together(environment, "RANK", "WORLD_SIZE")
        return _with_master(_read(environment, names), environment)
    return _srun(environment) if names is _SRUN else _read(environment, names)


def _readable(environment: Environment) -> Iterator[Launch]:
    """Every launcher's view, innermost first, without those whose variables are malformed."""
    for names in (_TORCHRUN, *_present(environment)):
        with contextlib.suppress(ConfigError):
            yield _launch(environment, names)


# ---- Choosing among launchers ----


def _sized(launch: Launch, size: int | None, environment: Environment) -> Launch:
    """Completes what a launcher says, if it gives no size."""
    if launch.size_is_known:
        return launch
    if size is None and _get(environment, "WORLD_SIZE"):
        size = read_index(environment["WORLD_SIZE"], "WORLD_SIZE")
    if size is None or size < launch.size:
        said = "does not say how many it started" if size is None else f"the size given is {size}"
        raise ConfigError(
            f"{launch.launcher} started this process as {launch}, but {said}: set WORLD_SIZE to "
            "the number of processes, or give size="
        )
    return replace(launch, size=size, size_is_known=True)


def _conflict(source: str, place: object, outer: Launch, variables: str) -> ConfigError:
    return ConfigError(
        f"by {source} this process is {place}, but {outer.launcher} started it as {outer}: unset "
        f"{variables} to follow {outer.launcher}, or give rank= and size="
    )


def _check_rank_variable(launch: Launch, outer: Launch) -> None:
    """RANK must be the launcher's, or count processes that each of its tasks has started."""
    agrees = launch.rank == outer.rank and launch.size == outer.size
    if not agrees and launch.size <= outer.size:
        raise _conflict("RANK and WORLD_SIZE", launch, outer, "both")
    if launch.size == 1 and not outer.size_is_known:
        _warn_alone(launch, outer)


def _check_alone(launch: Launch, names: _Variables, environment: Environment) -> None:
    """A launcher of one inside a launcher of several may be meant, or may be left over."""
    for outer in _readable(environment):
        if outer.size == 1 or (outer.launcher == "torchrun" and names is not _TORCHRUN):
            continue
        # torchrun is run once in each task, and srun and Flux start other launchers' daemons.
        if names is not _TORCHRUN and outer.launcher not in ("srun", "Flux"):
            variables = " and ".join(_first_set(environment, it) for it in (names.rank, names.size))
            raise _conflict(launch.launcher, launch, outer, variables)
        _warn_alone(launch, outer)
        return


def _warn_alone(launch: Launch, outer: Launch) -> None:
    warn_once(
        "alone",
        "this process is a cluster of one, as the variables of %s say, although by %s it is %s",
        launch.launcher,
        outer.launcher,
        outer,
    )


def _has_torch_variables(environment: Environment, in_a_job: bool) -> bool:
    if _get(environment, "RANK"):
        # RANK is too common a word to mean a launcher by itself.
        return bool(_get(environment, "WORLD_SIZE MASTER_ADDR"))
    # Job scripts often export WORLD_SIZE and leave the rank to srun or mpirun.
    return bool(_get(environment, "WORLD_SIZE")) and not in_a_job


def detect(environment: Environment = os.environ, size: int | None = None) -> Launch | None:
    """The innermost launcher's view. `size` serves where the launcher gives none."""
    names = next(_present(environment), None)
    if _has_torch_variables(environment, bool(names or _get(environment, "SLURM_JOB_ID"))):
        launch = _launch(environment, _TORCHRUN)
        if names and not _get(environment, "TORCHELASTIC_RUN_ID"):
            outer = _launch(environment, names)
            _check_rank_variable(launch, outer)
            if not launch.master and launch.size == outer.size and outer.size_is_known:
                launch = outer
        names = _TORCHRUN
    elif names:
        launch = _sized(_launch(environment, names), size, environment)
    else:
        return None
    if launch.size == 1:
        _check_alone(launch, names, environment)
    return launch


def refuse_several(source: str, environment: Environment = os.environ) -> None:
    """For a variable that describes a cluster of one, which every rank would have inherited."""
    if outer := next((it for it in _readable(environment) if it.size > 1), None):
        raise _conflict(source, "alone", outer, source)


def locate(rank: int, size: int, environment: Environment = os.environ) -> Launch:
    """For a process that was given its rank and size: the environment says only where to meet."""
    launches = [it if it.size_is_known else replace(it, size=size) for it in _readable(environment)]
    for launch in sorted(launches, key=lambda launch: launch.size != size):
        if launch.master or launch.one_host or launch.root_host:
            return replace(launch, rank=rank, size=size, local_size=size if launch.one_host else 0)
    return _with_master(Launch("torchrun", rank, size), environment)
