"""What the compiler makes of the kernels for an H100. This needs JAX's CUDA plugin but no GPU, and runs nothing."""

import importlib.util
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from jaxrl_llm import kernels, parallel
from jaxrl_llm.models.decoder import REMAT_POLICIES
from jaxrl_llm.types import Span

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 24 }
runtime_version { major: 13 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
GIB = 2**30

has_plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
pytestmark = pytest.mark.skipif(not has_plugin, reason="needs JAX's CUDA plugin")


def h100_kernels(count=1, **mesh_axes):
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{count}").devices
    mesh = parallel.make_mesh(devices=devices, **mesh_axes)
    return kernels.Kernels(parallel.Layout(mesh), kernels.backend_for(mesh))


def array(on, shape, dtype=jnp.bfloat16):
    """An abstract array whose first axis is split over all devices of the kernels `on`."""
    mesh = on.layout.mesh
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(mesh.axis_names)))


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile({"xla_gpu_autotune_level": 0})


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def loops(program):
    return program.as_text().count(" while(")


def calls(program, target):
    """The lines of the optimised program that call a kernel."""
    return [line for line in program.as_text().splitlines() if f'custom_call_target="{target}' in line]


def under_remat(function, remat):
    return jax.checkpoint(function, policy=jax.checkpoint_policies.save_only_these_names(*REMAT_POLICIES[remat]))


def attention_update(length, remat="keep_attention", devices=1):
    """Qwen3-1.7B's heads, with one row on each device."""
    on = h100_kernels(devices)

    def loss(query, key, value, ids):
        attend = on.packed_attention(kernels.TokenIds(ids, ids + 1, ids + 2))
        layer = under_remat(lambda *inputs: jnp.sin(attend(*inputs, None, 0, Span())[0]), remat)
        return layer(query, key, value).sum()

    query = array(on, (devices, length, 8, 2, 128))
    key = array(on, (devices, length, 8, 128))
    return compiled(jax.value_and_grad(loss, (0, 1, 2)), query, key, key, array(on, (devices, length), jnp.int32))


def test_attention_needs_memory_in_proportion_to_the_length():
    short = temporaries(attention_update(8192))
    long = temporaries(attention_update(32768))
    assert long < 4.2 * short
    assert long < 1.5 * GIB  # A bias for the whole row would alone take 2 GiB.


@pytest.mark.parametrize(
    ("remat", "devices", "passes"), [("keep_attention", 1, 1), ("keep_attention", 2, 1), ("full", 1, 2)]
)
def test_cudnn_runs_forward_once_if_attention_is_kept(remat, devices, passes):
    program = attention_update(2048, remat, devices)
    assert len(calls(program, '__cudnn$fmhaScaleBiasSoftmax"')) == passes
    [backward] = calls(program, "__cudnn$fmhaScaleBiasSoftmaxBackward")
    results = backward.partition(" custom-call(")[0]
    assert len(re.findall(r"bf16\[", results)) == 3  # The bias gets no gradient.
