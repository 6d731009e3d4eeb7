"""Runs c/soak.c as one long job, and fails if it stalls, reports an error or leaks resources.

    soak.py PROGRAM SECONDS SEED FLAG_OF_WIREUP_RUN...

All of the job's processes must be descendants of this process. Their resource usage is sampled
between epochs, and the job is throttled to half a core in total.
"""

import contextlib
import ctypes
import os
import select
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MAX_CORES = 0.5
STALL_SECONDS = 100
MIN_EPOCHS = 12
MIN_STEPS, MAX_STEPS = 40, 400
REPORT_ROWS = 10
# An agent keeps the last 64 to 80 ended namespaces, and sweeps the expired ones when its store has
# grown by half. The store is near its peak size after this many spawns.
WARM_UP_SPAWNS = 256
# WARM_UP and the times in KILLS are fractions of the run.
WARM_UP = 0.25
KILLS = [(0.1, "rank"), (0.3, "rank"), (0.45, "rank"), (0.6, "node"), (0.7, "rank"), (0.9, "rank")]
ROLES = ["launcher", "daemon", "agent", "rank"]
KIB = 1024
PR_SET_THP_DISABLE = 41


class Counters(NamedTuple):
    """The job's cumulative counters, and the number of its original ranks that are alive."""

    epochs: int
    collectives: int
    kill_count: int
    puts: int
    bytes_put: int
    original_ranks: int


class Usage(NamedTuple):
    private: int
    shared: int
    descriptors: int


@dataclass
class Process:
    pid: int
    parent: int
    name: str
    cpu_seconds: float

    def get_role(self, launcher: int) -> str | None:
        arguments = Path(f"/proc/{self.pid}/cmdline").read_text().split("\0")[1:-1]
        if self.pid == launcher:
            return "launcher"
        if self.name == "wireup":
            return {"agent": "agent", "node": "daemon"}.get("".join(arguments))
        return "rank" if self.name == "soak" and len(arguments) == 1 else None

    def read_usage(self) -> Usage:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        kib = {line.split(":")[0]: int(line.split()[1]) for line in lines if line.endswith(" kB")}
        descriptors = len(os.listdir(f"/proc/{self.pid}/fd"))
        return Usage((kib["RssAnon"] + kib["VmSwap"]) * KIB, kib["RssShmem"] * KIB, descriptors)


def list_process_tree(root_pid: int) -> list[Process]:
    all_processes = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(")")
            fields = rest.split()
            cpu = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
            all_processes.append(Process(int(pid), int(fields[1]), name, cpu))
    found = [process for process in all_processes if process.pid == root_pid]
    for ancestor in found:
        found.extend(process for process in all_processes if process.parent == ancestor.pid)
    return found


def wait_for_spawned_ranks(launcher: int, original_ranks: int) -> list[Process]:
    deadline = time.monotonic() + STALL_SECONDS
    while time.monotonic() < deadline:
        processes = list_process_tree(launcher)
        if sum(process.name == "soak" for process in processes) <= original_ranks:
            return processes
        time.sleep(0.01)
    return []


Sample = dict[tuple[str, int], Usage]


def sample_usage(processes: list[Process]) -> Sample:
    usages = {}
    for process in processes:
        # A process that is exiting reports no memory.
        with contextlib.suppress(OSError, KeyError):
            if role := process.get_role(processes[0].pid):
                usages[role, process.pid] = process.read_usage()
    return usages


def compute_allowed_growth(role: str, before: Counters, after: Counters, nodes: int) -> Usage:
    """Returns the growth allowed for a process, which is constant once namespaces expire."""
    warm_up_spawns = max(0, min(after.epochs, WARM_UP_SPAWNS) - before.epochs)
    has_store = role in ("agent", "rank")
    return Usage(
        private=(512 + warm_up_spawns) * KIB,
        shared=(512 + 3 * warm_up_spawns) * KIB if has_store else 0,
        # Links are opened on first use.
        descriptors=nodes if role == "agent" else 0,
    )


def find_leaks(history: list[tuple[float, Counters, Sample]]) -> list[str]:
    """Compares each process's maximum at the end of warm-up with its minimum at the end."""
    early = [entry for entry in history if entry[0] <= WARM_UP][-3:]
    late = history[-3:]
    nodes = sum(role == "agent" for role, _ in early[0][2])
    found = []
    for role in ROLES:
        allowed = compute_allowed_growth(role, early[-1][1], late[-1][1], nodes)
        surviving = [
            k for k in late[-1][2] if k[0] == role and all(k in s for *_, s in early + late)
        ]
        for index, metric in enumerate(Usage._fields):
            growth = max(
                min(s[key][index] for *_, s in late) - max(s[key][index] for *_, s in early)
                for key in surviving
            )
            formatter = (lambda n: n) if metric == "descriptors" else (lambda n: f"{n // KIB} KiB")
            line = (
                f"{role:8} {metric:11} grew {formatter(growth)}, limit {formatter(allowed[index])}"
            )
            print(line)
            found += [line] * (growth > allowed[index])
    return found


def print_row(seconds: float, counters: Counters, usages: Sample) -> None:
    row = f"{seconds:7.0f} {counters.epochs:6} {counters.collectives:11} {counters.kill_count:6}"
    row += f" {counters.bytes_put // KIB:8}"
    for role in ROLES:
        of_role = [usage for (process_role, _), usage in usages.items() if process_role == role]
        private, shared, descriptors = map(max, zip(*of_role, strict=True))
        row += f" {f'{private // KIB}+{shared // KIB}/{descriptors}':>16}"
    print(row, flush=True)


def run_soak(job: subprocess.Popen[bytes], seconds: float) -> list[str]:
    assert job.stdin and job.stdout
    print("Maximum over the processes of each role: private KiB + shared KiB / descriptors")
    print("seconds epochs collectives  kills  KiB put", *(f"{role:>16}" for role in ROLES))
    start, progress, cpu, kills, rows = time.monotonic(), 0.0, 0.0, list(KILLS), 0
    history: list[tuple[float, Counters, Sample]] = []
    steps, launch_cpu = MIN_STEPS, 0.0
    while progress < 1 or kills:
        epoch_start = time.monotonic()
        kill_target = kills.pop(0)[1] if kills and kills[0][0] <= progress else "none"
        job.stdin.write(f"{steps} {kill_target}\n".encode())
        if not select.select([job.stdout], [], [], STALL_SECONDS)[0]:
            subprocess.run(["wireup", "ps", str(job.pid)], check=False)
            return [f"epoch {len(history)} has taken {STALL_SECONDS} seconds"]
        if not (counts := job.stdout.readline().split()[1:]):
            return [f"the job ended in epoch {len(history)}"]
        cpu = max(cpu, sum(process.cpu_seconds for process in list_process_tree(job.pid)))
        launch_cpu = launch_cpu or cpu
        time.sleep(
            max(0, min((cpu - launch_cpu) / MAX_CORES, seconds) - (time.monotonic() - start))
        )
        counters = Counters(len(history) + 1, *map(int, counts))
        if not (processes := wait_for_spawned_ranks(job.pid, counters.original_ranks)):
            return [f"the spawned ranks of epoch {len(history)} did not exit"]
        elapsed = time.monotonic() - start
        progress = min(elapsed / seconds, counters.epochs / MIN_EPOCHS)
        # Scales the step count so that a run has many epochs on a machine of any speed.
        steps = int(steps * seconds / (3 * MIN_EPOCHS) / (time.monotonic() - epoch_start))
        steps = max(MIN_STEPS, min(steps, MAX_STEPS))
        history.append((progress, counters, sample_usage(processes)))
        if progress * REPORT_ROWS >= rows:
            rows = int(progress * REPORT_ROWS) + 1
            print_row(elapsed, *history[-1][1:])

    print(f"The job used {cpu / elapsed:.2f} cores.")
    survivors = job.communicate(timeout=STALL_SECONDS)[0].count(b"survived")
    missing = [f"{survivors} of {counters.original_ranks} ranks finished"] * (
        survivors != counters.original_ranks
    )
    return missing + find_leaks(history)


def main() -> None:
    program, seconds, seed, *flags = sys.argv[1:]
    placement = subprocess.check_output(["wireup", "run", *flags, "--dry-run", "true"])
    leader = len(placement.splitlines()) - 2
    command = ["wireup", "run", *flags, "--keep-going", "--stdin", str(leader), program, seed]
    # With transparent huge pages, RSS would grow in megabyte steps. The job inherits this setting.
    ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)
    with tempfile.TemporaryFile("w+") as log:
        pipe = subprocess.PIPE
        job = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, bufsize=0)
        try:
            errors = run_soak(job, float(seconds))
        finally:
            job.terminate()
            job.wait()
        log.seek(0)
        lines = log.readlines()
    # A rank that has lost its agent also fails its checks, but cannot abort the job.
    errors += [line.strip() for line in lines if "called PMIx_Abort" in line][:1]
    if errors:
        sys.exit("".join(lines[-40:]) + "\n".join(f"FAILED: {fault}" for fault in errors))
    print("passed")


main()
