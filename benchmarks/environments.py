"""The interpreter, packages and environment variables of each side."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCH = ROOT / ".bench"

_LIST_VERSIONS = """
import importlib.metadata, json, platform
found = {d.name.lower().replace("_", "-"): d.version for d in importlib.metadata.distributions()}
print(json.dumps({"python": platform.python_version(), **found}))
"""

_ALLOCATOR_VARIABLES = ("GLIBC_TUNABLES", "MALLOC_")
VARIABLES = {"JAX_PLATFORMS": "cpu", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Side:
    name: str
    module: str
    # The packages whose versions go into the results.
    packages: tuple[str, ...]
    # The Python that the side's requirements were resolved for. None runs it in the runner's own environment.
    python_version: str | None = None


SIDES = {
    side.name: side
    for side in (
        Side("ours", "benchmarks.sides.ours", ("jaxrl-llm", "jax", "jaxlib", "flax", "optax")),
        Side("trl", "benchmarks.sides.trl_grpo", ("trl", "torch", "transformers", "accelerate"), "3.11"),
        Side("tunix", "benchmarks.sides.tunix_grpo", ("google-tunix", "jax", "jaxlib", "flax", "optax"), "3.12"),
    )
}


def variables() -> dict[str, str]:
    """The process environment of every side. Each gets the default allocator, as its users do."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_ALLOCATOR_VARIABLES)}
    return inherited | VARIABLES


def interpreter(side: Side) -> str:
    """The side's Python. A peer's environment is built on first use, and again when its requirements change."""
    if side.python_version is None:
        return sys.executable
    folder = BENCH / side.name
    python = str(folder / "bin" / "python")
    requirements = ROOT / "benchmarks" / "requirements" / f"{side.name}.txt"
    installed = folder / "installed.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {side.name} in {folder}", file=sys.stderr)
        subprocess.run([_find_python(side.python_version), "-m", "venv", "--clear", folder], check=True)
        # The files list every package, so nothing unlisted (libtpu, CUDA) can come along.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "-r", requirements], check=True)
        shutil.copyfile(requirements, installed)
    return python


def versions(side: Side, python: str) -> dict[str, str | None]:
    found = json.loads(subprocess.check_output([python, "-c", _LIST_VERSIONS], cwd=ROOT))
    return {name: found.get(name) for name in ("python", *side.packages)}


def _find_python(version: str) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    candidates = [sys.executable, shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]
    for candidate in filter(None, candidates):
        # A pyenv shim can be on PATH and still refuse to run.
        answer = subprocess.run([candidate, "--version"], capture_output=True, text=True, check=False)
        if answer.stdout.startswith(f"Python {version}."):
            return str(candidate)
    raise FileNotFoundError(f"Found no Python {version}. Put python{version} on PATH, or install it with pyenv.")
