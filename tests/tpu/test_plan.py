"""`jaxrl-llm plan` with the real TPU compiler. `make tpu-compile` runs these; ALL=1 adds the slowest."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from jaxrl_llm.cli.plans import describe
from tests import notebooks, offline, tiny

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="run `make tpu-compile`")
large = pytest.mark.skipif(not os.environ.get("ALL"), reason="run `make tpu-compile ALL=1`")
GIB = 2**30
SMALL = dict(hidden_size=256, head_dim=128, intermediate_size=512, vocab_size=1024)


def plan(config, *flags, **changes):
    flags = (*flags, *(f"--config.{key.replace('__', '.')}={value}" for key, value in changes.items()))
    command = [*offline.prefix(), sys.executable, "-m", "jaxrl_llm", "plan", config, "--json", *flags]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    done = subprocess.run(command, env=environment | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    print(describe(found))
    return found


def only_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | SMALL | changes))
    return folder


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("qwen3_1_7b_v5e_8", 1.72e9),
        pytest.param("llama3_8b_v6e_16", 8.03e9, marks=large),
        pytest.param("qwen3_30b_a3b_v5p_64", 30.5e9, marks=large),
        pytest.param("llama3_70b_v5p_256", 70.6e9, marks=large),
    ],
)
def test_a_shipped_config_fits(name, parameters):
    found = plan(name)
    assert found["fits"]
    assert found["memory"]["always"]["optimiser state"] == pytest.approx(8 * parameters / found["chips"], rel=0.01)
    resident = sum(found["memory"]["always"].values())
    assert min(found["memory"]["sampling"].values()) > 0, "the compiler's total must cover the cache and the copy"
    assert resident + sum(found["memory"]["sampling"].values()) <= found["bytes_per_chip"] <= found["capacity_bytes"]
    # Each microbatch gathers the weights, in bfloat16, at least once.
    assert found["estimate"]["collective_bytes_per_chip"] > 2 * parameters / found["mesh"]["expert"]


def test_a_model_too_large_for_the_slice_is_told_so_without_compiling():
    found = plan("llama3_70b_v5p_256", "--topology=v5e-16")
    assert (found["fits"], found["compiled"]) == (False, False)
    assert "Does not fit" in describe(found)
    assert "optimiser state (32.8" in describe(found).partition("largest consumers")[2]


def test_activations_that_the_compiler_refuses_are_named(tmp_path):
    folder = only_config(tmp_path, intermediate_size=65536, num_hidden_layers=4)
    found = plan(
        "grpo",
        "--topology=v5e-1",
        model__name=folder,
        mesh__fsdp=1,
        speed__microbatch_tokens=32768,
        speed__remat="none",
        speed__narrowings=0,
    )
    assert (found["fits"], found["largest"][0]["name"]) == (False, "activations")
    assert found["bytes_per_chip"] > 16 * GIB


@large
def test_a_mesh_is_proposed_for_experts_across_two_slices(tmp_path):
    folder = only_config(
        tmp_path, model_type="qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128
    )
    found = plan("grpo", "--topology=v5p-16", "--slices=2", model__name=folder, data__max_prompt_tokens=256)
    assert found["fits"]
    assert found["mesh"] == dict(data=2, fsdp=2, tensor=1, expert=4, sampling_tensor=1)


@large
def test_a_sampler_on_half_of_the_hosts_compiles(tmp_path):
    sizes = dict(data__max_prompt_tokens=128, max_new_tokens=128, speed__narrowings=0, mesh__fsdp=2)
    folder = only_config(tmp_path, num_hidden_layers=1)
    found = plan("decoupled_ppo", "--topology=v5e-16", model__name=folder, placement__sampler="half", **sizes)
    assert (found["fits"], found["own_chips"], found["mesh"]["data"]) == (True, {"sampling": 8}, 4)
    assert found["memory"]["sampling"]["sampler's versions"] > found["memory"]["always"]["weights"]


def test_attention_uses_the_kernels_and_its_memory_is_linear_in_length():
    script = """
import os
from jaxrl_llm.plan.slices import Slice
os.environ.update(Slice.named("v5e-1").variables())
import jax, jax.numpy as jnp
from jaxrl_llm import kernels, parallel, types
devices = Slice.named("v5e-1").devices()
layout = parallel.Layout(parallel.make_mesh(devices=devices))
def total(query, key, value, ids):
    attend = kernels.Kernels(layout, kernels.backend_for(devices)).packed_attention(kernels.TokenIds(*ids))
    return attend(query, key, value, None, types.Span(softcap=50.0))[0].astype(float).sum()
for length in (8192, 32768):
    shapes = [((1, length, 8, 4, 128), "bfloat16"), *[((1, length, 8, 128), "bfloat16")] * 2, ((3, 1, length), "int32")]
    inputs = [jax.ShapeDtypeStruct(*shape, sharding=layout.sharding()) for shape in shapes]
    program = jax.jit(jax.grad(total, (0, 1, 2))).lower(*inputs).compile()
    assert "splash_mha_dkv" in program.as_text()
    print(program.memory_analysis().temp_size_in_bytes)
"""
    short, long = map(int, subprocess.check_output([*offline.prefix(), sys.executable, "-c", script]).split())
    assert long < 6 * short, "four times the length; a quadratic cost would be sixteen times"


def test_the_sharding_notebook(tmp_path):
    code = notebooks.code("sharding", MODEL=str(tiny.write_model(tmp_path / "model", num_hidden_layers=1)))
    command = [*offline.prefix(), sys.executable, "-c", f"{code}\nassert abs(alone / sharded - 1) < 1e-4 < alone"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "--config.placement" in done.stdout and "a device holds (24, 16)" in done.stdout
