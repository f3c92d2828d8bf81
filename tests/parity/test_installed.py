"""The package works away from the checkout, installed from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl_llm.checkpoints import RunDirectory

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.cases(quick=["wheel"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_runs_by_name(model_folder, tmp_path, source):
    pip, site = (sys.executable, "-m", "pip", "--quiet"), tmp_path / "site"
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        copy = shutil.copytree(
            ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
        )
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", site, package)

    options = dict(cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"})
    where = run(sys.executable, "-c", "import jaxrl_llm.configs.quickstart as c; print(c.__file__)", **options)
    assert where.startswith(str(site))
    settings = (f"--config.model.name={model_folder}", "--config.steps=2")
    assert "Accuracy on" in run(site / "bin" / "jaxrl-llm", "train", "quickstart", *settings, **options)
    assert len(RunDirectory(tmp_path / "runs" / "quickstart").metrics.read()) == 2
