"""A few numbers that stand for a run's result, so that a fixture need not hold its weights."""

import zlib

import jax
import numpy as np


def sketch(state, size=8):
    """Random projections of all models' weights. A change of norm d in the weights moves each by about d."""
    models = {"policy": state.params} | {name: model.params for name, model in state.models.items()}
    total = np.zeros(size)
    for path, weight in jax.tree.leaves_with_path(jax.device_get(models)):
        random = np.random.RandomState(zlib.crc32(jax.tree_util.keystr(path).encode()))
        total += random.standard_normal((size, weight.size)) @ np.ravel(weight).astype(np.float64)
    return total.tolist()


def summary(state, metrics):
    """Adam hides a gradient's scale from the weights, so its norm is given too."""
    columns = {key: [record[key] for record in metrics] for key in ("loss", "grad_norm", "tokens/with_loss")}
    return columns | {"weights": sketch(state)}


def assert_matches(found, recorded):
    """Up to the rounding of another CPU. Two steps move the weights by a norm of about 1.5."""
    np.testing.assert_array_equal(found["tokens/with_loss"], recorded["tokens/with_loss"])
    np.testing.assert_allclose(found["loss"], recorded["loss"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(found["grad_norm"], recorded["grad_norm"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(found["weights"], recorded["weights"], atol=0.005)
