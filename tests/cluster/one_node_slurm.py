"""Slurm's daemons, with their own key and folders, on a host that has only loopback."""

import os

from support import eventually

# A second node on this host, in its own partition. Its name sorts first, and does not resolve.
ALIAS = "alias"

_CONFIG = """
ClusterName=test
SlurmctldHost={node}
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
CredType=cred/munge
AuthInfo=socket=/run/munge/socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1
NodeName={node} CPUs=8 State=UNKNOWN
NodeName={alias} NodeHostname={node} Port=7001 CPUs=8 State=UNKNOWN
PartitionName={alias} Nodes={alias} State=UP
PartitionName=all Nodes={node} Default=YES State=UP
"""

# These mounts are the test host's alone. They keep the machine's cgroups and services out of reach.
_HIDE = """set -e
mount -t tmpfs -o ro none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /run
mkdir -m 755 /run/munge
"""

_DAEMONS = """set -e
mungekey --create --keyfile=/run/munge/key
munged --key-file=/run/munge/key --socket=/run/munge/socket --pid-file=/run/munge/pid \
    --log-file=/run/munge/log --seed-file=/run/munge/seed
slurmctld -D > "$0/slurmctld.log" 2>&1 &
slurmd -D -N "$2" > "$0/slurmd-$2.log" 2>&1 &
slurmd -D -N "$1" > "$0/slurmd.log" 2>&1
"""


def start_slurm(host, folder):
    """Returns the variables that srun and sbatch need."""
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(_CONFIG.format(node=host.name, alias=ALIAS, folder=folder))
    # slurmd insists on a cgroup plug-in. This one does nothing unless another plug-in asks it to.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    environment = {"SLURM_CONF": os.fspath(folder / "slurm.conf")}
    # Slurm asks the resolver for families that are in use, and 127.0.0.1 does not count as a use.
    host.add_address("lo", "127.0.0.2/8")
    host.configure("sh", "-c", _HIDE)
    daemons = host.start("sh", "-c", _DAEMONS, folder, host.name, ALIAS, environment=environment)

    def node_is_idle():
        logs = "".join(log.read_text() for log in folder.glob("*.log"))
        assert daemons.poll() is None, f"Slurm did not start:\n{daemons.stdout.read()}{logs}"
        if len(host.listening()) < 3:
            return False
        state = host.start("sinfo", "--noheader", "--format=%t", environment=environment)
        return state.communicate()[0].strip() == "idle"

    eventually(node_is_idle, 60)
    return environment
