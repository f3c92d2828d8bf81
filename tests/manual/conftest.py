import jax
import pytest

from jaxrl_llm import parallel
from jaxrl_llm.launch import sources
from tests import tiny


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    return str(tiny.write_model(tmp_path_factory.mktemp("one_layer"), num_hidden_layers=1))


@pytest.fixture
def small(tmp_path, monkeypatch):
    """An empty working directory, one device and few generated rows."""
    devices = jax.devices()[:1]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sources, "_GENERATED", 64)
    tiny.train_on_one_device(monkeypatch)
    monkeypatch.setattr(parallel, "default_mesh", lambda: parallel.make_mesh(devices=devices))
