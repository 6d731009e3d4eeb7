"""Builds the wheel: maturin's module, with the wireup command and its library as data.

They are installed as bin/wireup and lib/wireup/libpmix.so.2, where each finds the other.
lib/wireup/bin has mpirun, mpiexec and mpiexec.hydra, which are scripts
because a wheel cannot hold a link.
"""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin  # type: ignore

DATA_DIRECTORY = Path("bindings/python/wheel-data")
DESTINATIONS = {"wireup": "scripts/wireup", "libpmix.so": "data/lib/wireup/libpmix.so.2"}

LAUNCHER_NAMES = ["mpirun", "mpiexec", "mpiexec.hydra"]
LAUNCHER_SCRIPT = Path("bindings/python/backend/launcher.sh")

# Maturin reads no metadata without it.
DATA_DIRECTORY.mkdir(exist_ok=True)


def stage_artifacts() -> None:
    if not shutil.which("cargo"):
        raise SystemExit("building wireup needs Rust's cargo on the PATH")
    build = "cargo build --locked --release --message-format=json-render-diagnostics"
    output = subprocess.check_output([*build.split(), "-p", "wireup", "-p", "wireup-ffi"])
    messages = map(json.loads, output.splitlines())
    built = {Path(file).name: file for message in messages for file in message.get("filenames", [])}
    for name, destination in DESTINATIONS.items():
        (DATA_DIRECTORY / destination).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(built[name], DATA_DIRECTORY / destination)
    launcher_directory = DATA_DIRECTORY / "data/lib/wireup/bin"
    launcher_directory.mkdir(exist_ok=True)
    for name in LAUNCHER_NAMES:
        shutil.copy(LAUNCHER_SCRIPT, launcher_directory / name)


def build_wheel(*arguments: Any, **options: Any) -> str:
    stage_artifacts()
    return str(maturin.build_wheel(*arguments, **options))


build_sdist = maturin.build_sdist
