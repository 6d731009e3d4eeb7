#!/usr/bin/env python3
"""Compares wireup's placement and binding with prterun's, for generated mapping flags.

Each FILE is a topology from `lstopo --of xml`. Both launchers only print their maps, with Open
MPI's defaults. The hosts are temporary ones from ci/cluster, so this needs root and the packages
of `ci/setup test`. Exits with status 1 if a difference is not one of the known faults of prterun.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PRRTE = Path(os.environ.get("PRRTE", CACHE / "wireup/conda/openmpi"))
WIREUP = os.environ.get("WIREUP", str(ROOT / "target/release/wireup"))
LEVELS = ("package", "numa", "l3cache", "l2cache", "core", "hwthread")

# The host and the kernel's CPU indices of each rank, or None if the launcher refuses the flags.
Map = list[tuple[str, list[int]]] | None


@dataclass
class Machine:
    file: Path
    # The CPUs of each object of each level, by logical index.
    objects: dict[str, list[list[int]]]

    def count_objects(self, level: str) -> int:
        return len(self.objects[level])


def run_command(*command: object) -> str | None:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=10, check=False
        )
    except subprocess.TimeoutExpired:
        return None
    return result.stdout if result.returncode == 0 else None


def parse_list(text: str) -> list[int]:
    ranges = (part.split("-") for part in text.split(","))
    return [index for ends in ranges for index in range(int(ends[0]), int(ends[-1]) + 1)]


def load_machine(file: Path) -> Machine:
    objects = {}
    for level in LEVELS:
        name = "pu" if level == "hwthread" else level
        command = ("-i", file, "--only", name, "--cpuset-only", "--taskset", "--of", "console")
        output = run_command(PRRTE / "bin/lstopo-no-graphics", *command) or ""
        masks = [int(word, 16) for word in re.findall(r"0x[0-9a-f]+", output)]
        objects[level] = [[i for i in range(m.bit_length()) if m >> i & 1] for m in masks]
    return Machine(file, objects)


def generate_flags(machine: Machine, generator: random.Random) -> str:
    """Returns flags of the kinds that job scripts use. Some of them do not fit the machine."""
    choose, cores = generator.choice, machine.count_objects("core")
    levels = [level for level in LEVELS if machine.objects[level]]
    level = choose(levels)
    hosts, host_count = choose(
        [
            ("", 1),
            (f"-H n0:{cores},n1:{cores}", 2),
            ("-H n0:4,n1:4,n2:4", 3),
            ("-H n0:6,n1:2", 2),
            ("--hostfile hosts", 2),
        ]
    )
    policy = choose(
        [
            "",
            "slot",
            "node",
            level,
            level,
            level,
            f"{level}:span",
            f"ppr:{choose([1, 2, 3])}:node",
            f"ppr:{choose([1, 2])}:{choose(levels[:3])}",
            f"pe-list={choose(['1', '0,2', '3,1,2', '0-3'])}{choose(['', ':ordered'])}",
            "rankfile:file=ranks",
        ]
    )
    if policy.startswith("rankfile"):
        return f"-H n0:4,n1:4 --map-by {policy} {choose(['', '-n 2', '-n 3'])}"
    is_list = policy.startswith("pe-list")
    has_width = not is_list and not re.match("l2cache|core|hwthread", policy) and choose([0, 0, 1])
    has_threads = policy.startswith("hwthread") or choose([0, 0, 0, 0, 1])
    finer_levels = levels[levels.index(level) :] if level in policy else levels
    bindings = [name for name in finer_levels if name != "hwthread" or has_threads]
    if has_width or is_list:
        bindings = ["hwthread" if has_threads else "core"]
    elif bindings[-1] != "hwthread":
        bindings += ["none", "core:overload-allowed"]
    policy += f":PE={choose([2, 2, 3, 4])}" if has_width else ""
    policy += ":hwtcpus" if has_threads else ""
    policy += choose([""] * 9 + [":oversubscribe"])
    counts = [None, 1, 2, 3, 4, 5, 6, 8, cores, cores + 2, cores * host_count]
    count = None if policy.startswith("ppr") and choose([0, 1, 1]) else choose(counts)
    orders = ["slot", "node"] + (["fill", "span"] if level in policy else [])
    flags = {
        "-n": count,
        "--map-by": policy,
        "--bind-to": choose([None, choose(bindings)]),
        "--rank-by": choose([None, None, choose(orders)]),
    }
    return " ".join([hosts] + [f"{flag} {value}" for flag, value in flags.items() if value]).strip()


def run_prterun(machine: Machine, flags: str) -> Map:
    options = "--allow-run-as-root --runtime-options donotlaunch --display map"
    topology = ("--prtemca", "hwloc_use_topo_file", machine.file)
    output = run_command(PRRTE / "bin/prterun", *options.split(), *topology, *flags.split(), "true")
    ranks, host = {}, ""
    for line in (output or "").splitlines():
        if match := re.match(r"Data for node: (\S+)", line):
            host = match[1]
        elif match := re.search(r"Process rank: (\d+) Bound: (.*)", line):
            cpus = []
            # prterun labels hardware threads as logical, but prints the kernel's indices.
            for kind, indices in re.findall(r"(core|hwt):L([\d,-]+)", match[2]):
                for index in parse_list(indices):
                    cpus += machine.objects["core"][index] if kind == "core" else [index]
            ranks[int(match[1])] = (host, sorted(cpus))
    return [ranks[rank] for rank in sorted(ranks)] or None


def run_wireup(machine: Machine, flags: str) -> Map:
    options = ("--mapping-defaults", "openmpi", "--dry-run", "--topology", machine.file)
    output = run_command(WIREUP, "run", *options, *flags.split(), "true")
    rows = [line.split() for line in (output or "").splitlines()[1:]]
    return [(row[1], parse_list(row[2]) if row[2][0].isdigit() else []) for row in rows] or None


def explain_difference(machine: Machine, flags: str, expected: Map, actual: Map) -> str | None:
    """Returns the fault of prterun that accounts for a difference, if one does."""
    option = re.search(r"--map-by (\S+)", flags)
    policy = option[1] if option else ""
    count = re.search(r"-n (\d+)", flags)
    level = next((name for name in LEVELS if name in policy), None)
    binding = next((name for name in LEVELS if f"--bind-to {name}" in flags), None)
    is_ppr, is_refused = policy.startswith("ppr"), expected is None
    hosts = {host for host, _ in actual or []}
    faults = {
        "counts a range in a CPU list as one CPU": re.match(r"pe-list=\d+-", policy),
        "starts the ranks of a CPU list on one host only": (
            policy.startswith("pe-list") and not count and len(hosts) > 1
        ),
        "maps to objects that have no usable CPU": level and not all(machine.objects[level]),
        "starts more ranks than -n": count and expected and len(expected) > int(count[1]),
        "ignores slots when it oversubscribes by object": (
            level and not is_ppr and "oversubscribe" in policy and len(hosts) > 1
        ),
        "fails to map by node on hosts with unequal slots": (
            is_refused and policy.startswith("node") and "n0:6,n1:2" in flags
        ),
        "refuses its own default rank count with PE=N": (
            is_refused and "PE=" in policy and not is_ppr and not count
        ),
        "refuses to bind above the mapped level": (
            is_refused and level and binding and LEVELS.index(binding) < LEVELS.index(level)
        ),
    }
    return next((f"prterun {fault}" for fault, applies in faults.items() if applies), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path)
    parser.add_argument("--count", type=int, default=150, help="combinations for each file")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps prterun's answers")
    parser.add_argument("--verbose", action="store_true", help="print explained differences too")
    arguments = parser.parse_args()
    if "CLUSTER_HOSTS" not in os.environ:
        return subprocess.call([ROOT / "ci/cluster", "3", sys.executable, *sys.argv])

    machines = [load_machine(file.resolve()) for file in arguments.files]
    cache_file = arguments.cache and arguments.cache.resolve()
    cache = json.loads(cache_file.read_text()) if cache_file and cache_file.exists() else {}
    outcomes: Counter[str] = Counter()
    os.chdir(tempfile.mkdtemp())
    Path("hosts").write_text("n0\nn1\n")
    Path("ranks").write_text("rank 0=n1 slot=0:1-2\nrank 1=n0 slot=3\nrank 2=+n1 slot=0\n")
    for machine in machines:
        generator = random.Random(machine.file.name)
        combinations: dict[str, None] = {}
        while len(combinations) < arguments.count:
            combinations[generate_flags(machine, generator)] = None
        for flags in combinations:
            key = f"{machine.file.name} {flags}"
            if key not in cache:
                cache[key] = run_prterun(machine, flags)
            expected = cache[key] and [(host, cpus) for host, cpus in cache[key]]
            actual = run_wireup(machine, flags)
            if expected == actual:
                outcomes["equal" if actual else "equal: both refuse"] += 1
                continue
            fault = explain_difference(machine, flags, expected, actual)
            outcomes[fault or "UNEXPLAINED"] += 1
            if arguments.verbose or not fault:
                print(f"{key}: {fault}\n  prterun: {format_map(expected)}")
                print(f"  wireup:  {format_map(actual)}")
    if cache_file:
        cache_file.write_text(json.dumps(cache))
    for outcome, count in outcomes.most_common():
        print(f"{count:5}  {outcome}")
    return int("UNEXPLAINED" in outcomes)


def format_map(ranks: Map) -> str:
    words = (f"{host}:{','.join(map(str, cpus))}" for host, cpus in ranks or [])
    return " ".join(words) or "refused"


if __name__ == "__main__":
    sys.exit(main())
