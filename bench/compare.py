#!/usr/bin/env python3
"""Runs a PMIx benchmark under wireup and under baseline launchers, in turn, and prints the ratios.

The baselines are PRRTE with each of its two data stores, and Slurm, all with OpenPMIx. Each row
shows the fastest baseline. Each run creates temporary hosts with ci/cluster, so this needs root
and the packages of `ci/setup test`. Exits with status 1 if a goal is missed.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PRRTE = CACHE / "wireup/conda/openmpi"
OPERATIONS = ("fence", "modex", "get", "construct", "destruct")
# The target speedup over the fastest baseline for each of OPERATIONS. The default target is 2.
GOALS = {
    "1x2": (200, 20, 150, 150, 200),
    "1x32": (16, 40, 150, 25, 24),
    "2x1": (7, 12, 150, 14, 10),
    "4x4": (7, 20, 150, 15, 7),
    "16x2": (7, 30, 160, 16, 7),
    "8x4:65536": (7, 4, 20, 200, 7),
}

Times = dict[str, float]


def build_program(name: str) -> Path:
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    program = ROOT / "target" / name
    flags = subprocess.check_output(["pkg-config", "--cflags", "pmix"], text=True).split()
    source = ROOT / "bench" / f"{name}.c"
    subprocess.run(["cc", "-O2", "-o", str(program), str(source), *flags, "-lpmix"], check=True)
    return program


def build_launch_commands(nodes: int, per_node: int) -> dict[str, str]:
    size = nodes * per_node
    hosts = ",".join(f"n{i}:{per_node}" for i in range(nodes))
    placement = f"--host {hosts} -n {size} --bind-to none"
    root, prrte = shlex.quote(str(ROOT)), shlex.quote(str(PRRTE))
    prterun = (
        f"LD_LIBRARY_PATH={prrte}/lib {prrte}/bin/prterun {placement} --allow-run-as-root "
        "--prtemca plm_ssh_agent $CLUSTER_SSH -x LD_LIBRARY_PATH"
    )
    # Slurm's default tree fence can return before all ranks have entered it.
    srun = f"env SLURM_PMIX_FENCE=ring srun --mpi=pmix --overcommit -N{nodes} -n{size}"
    return {
        "slurm": f"{root}/tests/jobs/support/slurm {srun}",
        "prrte": f"env {prterun}",
        "prrte+hash": f"env PMIX_MCA_gds=hash {prterun}",
        "wireup": f"{root}/target/release/wireup run {placement} --launch-agent $CLUSTER_SSH",
    }


def run_once(name: str, command: str, nodes: int) -> Times:
    """Returns the times printed. A baseline may fail partway: Slurm does not support groups."""
    result = subprocess.run(
        [str(ROOT / "ci/cluster"), str(nodes), "sh", "-c", f"timeout -k 3 40 {command}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    rows = (line.split() for line in result.stdout.splitlines())
    times = {row[0]: float(row[1]) for row in rows if len(row) == 2 and row[1][0].isdigit()}
    if not times or (result.returncode and name == "wireup"):
        sys.exit(f"{result.stderr}\n{name} exited with {result.returncode}")
    # Released OpenPMIx returns from a destruct without waiting for other nodes;
    # one that waits costs at least a fence.
    for suffix in ("", "_nb"):
        if name != "wireup" and nodes > 1 and f"destruct{suffix}" in times:
            times[f"destruct{suffix}"] = max(times[f"destruct{suffix}"], times[f"fence{suffix}"])
    return times


def measure_shape(program: Path, shape: str, runs: int) -> dict[str, Times]:
    """Returns the median time of each operation under each launcher."""
    layout, _, size = shape.partition(":")
    nodes, per_node = map(int, layout.split("x"))
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(runs):
        for name, launcher in build_launch_commands(nodes, per_node).items():
            # wireup's iterations are shorter, so it needs more of them for a stable result.
            iterations = 1000 if name == "wireup" else 100
            command = f"{launcher} {shlex.quote(str(program))} {iterations} {size or 1024}"
            for operation, time in run_once(name, command, nodes).items():
                samples[operation][name].append(time)
    return {
        operation: {name: statistics.median(times) for name, times in by_name.items()}
        for operation, by_name in samples.items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(GOALS), help="NODESxRANKS[:BYTES]")
    parser.add_argument("--program", choices=["pmix_bench", "pmix_variety"], default="pmix_bench")
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    program = build_program(args.program)

    missed = []
    for shape in args.shapes:
        goals = dict(zip(OPERATIONS, GOALS.get(shape, ()), strict=False))
        for operation, times in measure_shape(program, shape, args.runs).items():
            wireup_time = times.pop("wireup")
            line = f"{shape:10} {operation:13} wireup {wireup_time:10.2f} us"
            if times:
                baseline, goal = min(times, key=times.__getitem__), goals.get(operation, 2)
                ratio = times[baseline] / wireup_time
                line += f"  {baseline:10} {times[baseline]:10.2f} us {ratio:7.1f}x (goal {goal}x)"
                if ratio < goal:
                    missed.append(f"{shape} {operation}")
            print(line, flush=True)
    print(f"missed: {', '.join(missed)}" if missed else "every goal met")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
