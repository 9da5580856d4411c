"""The shell commands that start each library's timed program, from node0 of a cluster."""

import os
from collections.abc import Callable
from pathlib import Path
from shlex import quote

from layouts import Layout
from paths import HERE, PEERS, PYTHON

CORES = len(os.sched_getaffinity(0))
# More ranks of PyTorch than this take minutes to start.
MOST_PYTORCH_RANKS = 8
# The threads of NumPy's BLAS would spin on the ranks' cores for a while.
WITH_NUMPY = f"OMP_NUM_THREADS=1 {PYTHON} {HERE / 'arrays.py'}"

# This gives the program that an MPI starts, from the folder of that MPI.
Program = Callable[[Path], str]


def on_every_rank(layout: Layout, program: str) -> str:
    """Starts a program once for each rank, with the variables that torchrun would set."""
    root = f"MASTER_ADDR=10.77.0.{layout.nodes[0] + 1} MASTER_PORT=29500"
    starts = [
        f"vsh node{node} RANK={rank} WORLD_SIZE={len(layout.nodes)} {root} {quote(program)} &"
        for rank, node in enumerate(layout.nodes)
    ]
    return " ".join([*starts, "wait"])


def tierce_nics(layout: Layout) -> str:
    """Names the NICs for tierce where there are several, as they are named for Gloo."""
    return f"TIERCE_IFACE={','.join(layout.nics)}" if len(layout.nics) > 1 else ""


def pytorch(layout: Layout, script: Path, arguments: str = "") -> str:
    variables = f"GLOO_SOCKET_IFNAME={','.join(layout.nics)} {tierce_nics(layout)}"
    return on_every_rank(layout, f"{variables} {PYTHON} {quote(str(script))} {arguments}")


def hosts(layout: Layout) -> str:
    nodes = dict.fromkeys(layout.nodes)
    return ",".join(f"node{node}:{layout.nodes.count(node)}" for node in nodes)


def timed_in_c(root: Path) -> str:
    return f"{root}/timed"


def timed_with_mpi4py(root: Path) -> str:
    return f"env MPI4PY_LIBMPI={root}/lib {WITH_NUMPY} mpi4py"


def openmpi(layout: Layout, options: str, program: Program = timed_in_c) -> str:
    root = PEERS / "openmpi"
    # A switch that adds delay needs a core too.
    must_yield = len(layout.nodes) > CORES or layout.delay_ms > 0
    return (
        f"{root}/bin/mpirun --allow-run-as-root --bind-to none --prtemca plm_ssh_agent vsh "
        f"--mca pml ob1 --mca btl self,sm,tcp --mca mpi_yield_when_idle {int(must_yield)} "
        f"{options} -H {hosts(layout)} {program(root)}"
    )


def mpich(layout: Layout, program: Program = timed_in_c) -> str:
    root = PEERS / "mpich"
    # Left alone, UCX would see one kernel, and copy between the nodes through memory.
    return (
        f"UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 {root}/bin/mpirun "
        "-launcher rsh -launcher-exec $(command -v vsh) "
        f"-hosts {hosts(layout)} -np {len(layout.nodes)} {program(root)}"
    )


def intel_mpi(layout: Layout, program: Program = timed_in_c) -> str:
    root = PEERS / "intel"
    fabrics = "shm:ofi" if layout.node_count > 1 else "shm"
    names = ",".join(f"node{node}" for node in range(layout.node_count))
    return (
        f"I_MPI_ROOT={root} LD_LIBRARY_PATH={root}/lib FI_PROVIDER_PATH={root}/lib "
        f"FI_PROVIDER=tcp FI_TCP_IFACE=eth0 I_MPI_FABRICS={fabrics} I_MPI_PIN=0 "
        f"{root}/bin/mpiexec.hydra -bootstrap rsh -bootstrap-exec $(command -v vsh) -iface eth0 "
        f"-hosts {names} -ppn {layout.nodes.count(0)} -n {len(layout.nodes)} {program(root)}"
    )


def case_arguments(layout: Layout) -> str:
    return " ".join(f"{case.call}:{case.size}:{case.turns}" for case in layout.cases)


def has_cores_to_spin(layout: Layout) -> bool:
    """MPICH and Intel MPI never yield a core, so they run only where no other process needs it."""
    return len(layout.nodes) <= CORES and not layout.network


def peer_commands(layout: Layout) -> dict[str, str]:
    """Gives the command of each peer that suits the layout."""
    cases = case_arguments(layout)
    ranks = len(layout.nodes)
    commands = {"openmpi": f"{openmpi(layout, '--mca coll ^han')} {cases}"}
    if 1 < layout.node_count < ranks:
        commands["openmpi-han"] = f"{openmpi(layout, '--mca coll_han_priority 100')} {cases}"
    if ranks <= MOST_PYTORCH_RANKS:
        commands["gloo"] = pytorch(layout, HERE / "pytorch.py", f"gloo {cases}")
    if has_cores_to_spin(layout):
        commands["mpich"] = f"{mpich(layout)} {cases}"
        commands["intel-mpi"] = f"{intel_mpi(layout)} {cases}"
    return commands


def language_commands(layout: Layout, in_c: Path, with_peers: bool) -> dict[str, str]:
    """Gives the commands of tierce from C and from NumPy, and of mpi4py on each MPI that suits the layout."""
    programs = {"tierce-c": in_c, "tierce-numpy": f"{WITH_NUMPY} tierce"}
    cases = case_arguments(layout)
    commands = {
        name: on_every_rank(layout, f"{tierce_nics(layout)} {program} {cases}")
        for name, program in programs.items()
    }
    if with_peers:
        commands["mpi4py-openmpi"] = (
            f"{openmpi(layout, '--mca coll ^han', timed_with_mpi4py)} {cases}"
        )
    if with_peers and has_cores_to_spin(layout):
        commands["mpi4py-mpich"] = f"{mpich(layout, timed_with_mpi4py)} {cases}"
        commands["mpi4py-intel"] = f"{intel_mpi(layout, timed_with_mpi4py)} {cases}"
    return commands


def tierce_commands(layout: Layout, natives: dict[str, Path], with_torch: bool) -> dict[str, str]:
    """Gives the command of each build of native.rs, and of the PyTorch backend if it is wanted."""
    cases = case_arguments(layout)
    commands = {}
    for name, program in natives.items():
        # An earlier commit may not accept a list of NICs.
        nics = tierce_nics(layout) if name == "tierce" else ""
        commands[name] = on_every_rank(layout, f"{nics} {program} {cases}")
    if with_torch and len(layout.nodes) <= MOST_PYTORCH_RANKS:
        commands["tierce-torch"] = pytorch(layout, HERE / "pytorch.py", f"tierce {cases}")
    return commands
