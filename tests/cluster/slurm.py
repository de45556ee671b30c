"""Debian's Slurm with accounting: two working nodes on this host, and four absent GPU nodes."""

import os
from contextlib import ExitStack, contextmanager

from tests.cluster.daemons import daemon, need, output
from tests.processes import wait_until

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=localhost
AccountingStoragePass={folder}/munge.socket
NodeName=n[0-1] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[6830-6831] CPUs=2 RealMemory=8000
NodeName=gpu[0-3] NodeAddr=127.0.1.[1-4] CPUs=96 RealMemory=1000000 Gres=gpu:8 State=DOWN
PartitionName=cpu Nodes=n[0-1] Default=YES
PartitionName=gpu Nodes=gpu[0-3]
"""
SLURMDBD_CONF = """
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


@contextmanager
def slurm_cluster(folder):
    """``SLURM_CONF`` must name slurm.conf in the folder."""
    need("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "sbatch")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
    for name, content in (
        ("slurmdbd.conf", SLURMDBD_CONF.format(folder=folder).encode()),
        ("munge.key", os.urandom(128)),
    ):
        (folder / name).write_bytes(content)
        (folder / name).chmod(0o600)
    for name in ("state", "spool-n0", "spool-n1"):
        (folder / name).mkdir()
    database = ("--no-defaults", "--user=root", f"--datadir={folder}/db")
    output("mariadb-install-db", *database, "--skip-test-db")
    munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munge_socket = f"--socket={folder}/munge.socket"

    with ExitStack() as running:

        def start(name, *words, ready):
            return running.enter_context(daemon(folder / f"{name}.log", *words, ready=ready))

        start(
            "munged",
            *("munged", "--foreground", "--force", munge_socket, *munge),
            ready=("munge", "--no-input", munge_socket),
        )
        start(
            "mariadbd",
            *("mariadbd", *database, f"--socket={folder}/db.socket", "--bind-address=127.0.0.1"),
            "--skip-grant-tables",
            ready=("mariadb", "--no-defaults", "--host=127.0.0.1", "--execute=select 1"),
        )
        start("slurmdbd", "slurmdbd", "-D", ready=("sacctmgr", "list", "cluster"))
        start("slurmctld", "slurmctld", "-D", ready=("sinfo",))
        for node in ("n0", "n1"):
            start(node, "slurmd", "-D", "-N", node, ready=("true",))
        wait_until(lambda: output("sinfo", "-h", "-p", "cpu", "-o", "%D %T") == "2 idle", 60, 0.5)
        try:
            yield
        finally:
            cancel_everything()


def cancel_everything():
    output("scancel", "--me")
    wait_until(lambda: not output("squeue", "--noheader"), 90, 0.5)


def accounted(since):
    """The name and state of each of clickmill's jobs after the one with that id."""
    rows = output("sacct", "-nPX", "--format=JobID,JobName,State").splitlines()
    return [
        (name.split("-")[1], state.split()[0])
        for number, name, state in (row.split("|") for row in rows)
        if int(number) > since and name.startswith("clickmill-")
    ]
