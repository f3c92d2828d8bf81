"""Attention and expert kernels against dense sums. Those for accelerators are interpreted, unless one is at hand."""

import functools
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import kernels, parallel
from jaxrl_llm.types import Span
from tests import tiny

RNG = np.random.default_rng(0)
ROWS = [  # (group, response, first position, tokens)
    [(0, -1, 0, 140), (0, 0, 140, 7), (0, 1, 140, 130), (1, 2, 0, 9), (2, -1, 0, 3), (2, 4, 3, 5), (-1, -1, 0, 218)],
    [(2, -1, 0, 3), (2, 5, 3, 300), (2, 6, 3, 209)],
]
TABLE = np.array([[(g, r, p + i) for g, r, p, n in row for i in range(n)] for row in ROWS])
PLATFORM = jax.default_backend()
BACKENDS = {
    "xla": replace(kernels.CPU, attention=128),
    "tpu": replace(tiny.TPU, interpret=PLATFORM != "tpu"),
    "gpu": replace(kernels.GPU, attention=128, interpret=True),
}
BACKENDS["h100"] = replace(kernels.GPU, attention=128)  # Only ever lowered.
if PLATFORM == "gpu":
    BACKENDS["gpu"] = replace(kernels.backend_for(parallel.make_mesh(devices=jax.devices()[:1])), attention=128)


def kernels_of(name):
    return kernels.Kernels(parallel.Layout(parallel.make_mesh(devices=jax.devices()[:1])), BACKENDS[name])


def cap(scores, span):
    return scores if span.softcap is None else span.softcap * jnp.tanh(scores / span.softcap)


def attention_of(name, table, span):
    attend = kernels_of(name).packed_attention(kernels.TokenIds(*jnp.asarray(table.transpose(2, 0, 1))))
    return lambda *inputs: attend(*inputs, None, 0, span)[0]


def attention_inputs(length, dtype):
    """Query, key, value and a cotangent."""
    shapes = (2, length, 2, 3, 8), (2, length, 2, 8), (2, length, 2, 8), (2, length, 2, 3, 8)
    return [jnp.asarray(RNG.normal(size=shape), dtype) for shape in shapes]


def value_and_gradients(function, inputs, probe):
    outputs = jax.jit(lambda *x: (function(*x), *jax.vjp(function, *x)[1](probe)))(*inputs)
    return [np.asarray(x, np.float32) for x in outputs]


def assert_close(found, expected, dtype):
    if dtype == jnp.bfloat16:
        assert all(tiny.relative_distance(*pair) < 0.02 for pair in zip(found, expected, strict=True))
    else:
        chex.assert_trees_all_close(found, expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("name", "span", "dtype", "length", "marker"),
    [
        ("xla", Span(), jnp.float32, 512, "while"),
        ("xla", Span(20, 3.0), jnp.float32, 512, "while"),
        ("tpu", Span(), jnp.float32, 512, "splash"),
        ("tpu", Span(None, 3.0), jnp.float32, 512, "splash"),
        ("gpu", Span(), jnp.bfloat16, 512, "cudnn_forward"),
        ("gpu", Span(20), jnp.bfloat16, 512, "cudnn_forward"),
        ("gpu", Span(), jnp.bfloat16, 75, "cudnn_forward"),
        ("gpu", Span(), jnp.float32, 512, "cudnn_forward"),
        ("gpu", Span(20), jnp.float32, 512, "cudnn_forward"),
        ("gpu", Span(), jnp.float32, 75, "cudnn_forward"),
        ("gpu", Span(20, 3.0), jnp.float32, 512, "while"),
    ],
)
def test_packed_attention_matches_a_dense_mask_in_value_and_gradient(name, span, dtype, length, marker):
    if PLATFORM == "gpu" and marker == "cudnn_forward" and dtype == jnp.float32:
        pytest.skip("cuDNN takes float32 only when it is interpreted")
    table = TABLE[:, :length]
    q, k = table[:, :, None], table[:, None, :]
    mask = (q[..., 0] == k[..., 0]) & ((k[..., 1] == -1) | (k[..., 1] == q[..., 1])) & (k[..., 2] <= q[..., 2])
    mask &= q[..., 2] - k[..., 2] < (span.window or 512)
    is_real = (table[..., 0] >= 0)[..., None, None, None]
    *inputs, probe = attention_inputs(length, dtype)

    def packed(*inputs):
        output = attention_of(name, table, span)(*inputs)
        return output * is_real if name == "tpu" else output  # Only splash gives padding an output.

    def dense(*inputs):
        query, key, value = (x.astype(jnp.float32) for x in inputs)
        weights = jax.nn.softmax(cap(jnp.einsum("rmkqh,rnkh->rkqmn", query, key), span), where=mask[:, None, None])
        return (jnp.einsum("rkqmn,rnkh->rmkqh", weights, value) * is_real).astype(dtype)

    assert marker in jax.jit(packed).lower(*inputs).as_text(debug_info=True)
    assert_close(value_and_gradients(packed, inputs, probe), value_and_gradients(dense, inputs, probe), dtype)


@pytest.mark.parametrize("name", ["xla", "gpu"])
def test_packed_attention_reads_no_block_that_the_mask_hides(name):
    table = np.array([[(i // 256, -1, i % 256) for i in range(512)]] * 2)
    query, key, value, probe = attention_inputs(512, jnp.bfloat16)
    poisoned = value.at[:, 128:256].set(jnp.nan)  # Hidden from earlier tokens, and from the second sequence.
    for found in value_and_gradients(attention_of(name, table, Span()), (query, key, poisoned), probe)[:2]:
        assert np.isnan(found[:, 128:256]).all()
        assert np.isfinite(found[:, :128]).all()
        assert np.isfinite(found[:, 256:]).all()


def lowered_for(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def test_cudnn_attention_lowers_without_a_gpu_even_under_vmap():
    attend = attention_of("h100", TABLE, Span())
    gradient = jax.vmap(jax.grad(lambda *inputs: attend(*inputs).sum()))
    text = lowered_for("cuda", gradient, *(x[None] for x in attention_inputs(512, jnp.bfloat16)[:3]))
    assert "fmhaScaleBiasSoftmaxBackward" in text


@pytest.mark.parametrize("name", ["xla", "tpu"])
@pytest.mark.parametrize("span", [Span(), Span(5, 2.0)])
def test_cached_attention_merges_two_caches_and_reads_no_unfilled_block(name, span):
    query = jnp.asarray(RNG.normal(size=(3, 2, 2, 4)))
    keys, values = (jnp.asarray(RNG.normal(size=(2, 4, 3, 2, 8, 4))) for _ in range(2))  # Two layers of 4 x 8 keys.
    lengths = np.array([[11, 0, 16], [2, 0, 20]])
    poisoned = values.at[:, 3].set(jnp.nan)
    if name == "tpu":  # Each row stops at its own end.
        poisoned = poisoned.at[1, 1:, 0].set(jnp.nan)
    attend = functools.partial(kernels_of(name).attend_to_cache, query, kernels.LayerCache(keys, poisoned))
    first = attend(0, span, lengths.sum(axis=0)[:, None] - 1, lengths[0, :, None])
    found = attend(1, span, lengths[1, :, None] - 1, lengths[1, :, None], first).output()
    for row, head in np.ndindex(3, 2):
        key, value = (
            np.concatenate([x[depth, :, row, head].reshape(32, 4)[: lengths[depth, row]] for depth in range(2)])[
                -(span.window or 64) :
            ]
            for x in (keys, values)
        )
        expected = jax.nn.softmax(cap(query[row, head] @ key.T, span)) @ value if len(key) else 0
        np.testing.assert_allclose(found[row, head], expected, atol=1e-5)


@pytest.mark.parametrize("name", ["xla", "tpu"])
def test_experts_match_a_sum_over_all_of_them_in_value_and_gradient(name):
    chosen = np.stack([RNG.permutation([0, 1, 3, 4])[:2] for _ in range(90)]).reshape(2, 45, 2)  # Nobody wants 2.
    shapes = (2, 45, 12), (2, 45, 2), (5, 6, 12), (5, 6, 12), (5, 12, 6)
    inputs = [jnp.asarray(RNG.normal(size=shape) / 2) for shape in shapes]

    def grouped(x, shares, *weights):
        return kernels_of(name).mix_experts(x, jnp.asarray(chosen), shares, weights, jax.nn.silu)

    def dense(x, shares, gate, up, down):
        inner = jax.nn.silu(jnp.einsum("rld,efd->rlef", x, gate)) * jnp.einsum("rld,efd->rlef", x, up)
        return jnp.einsum("rlef,edf,rlke,rlk->rld", inner, down, jax.nn.one_hot(chosen, 5), shares)

    found, expected = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: jnp.sin(f(*x)).sum(), range(5)))(*inputs) for f in (grouped, dense)
    )
    chex.assert_trees_all_close(found, expected, atol=2e-5, rtol=2e-5)
