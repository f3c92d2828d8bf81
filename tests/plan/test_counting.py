"""What `plan` works out without the TPU compiler. tests/tpu has the rest."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxrl_llm import UserError, parallel
from jaxrl_llm.cli.plans import describe_ranking
from jaxrl_llm.launch.config import load_config, named_configs
from jaxrl_llm.launch.planning import plan, rank, workloads
from jaxrl_llm.models.decoder import Decoder
from jaxrl_llm.models.towers import TOWER
from jaxrl_llm.parallel.capacity import bytes_per_device
from jaxrl_llm.plan import hlo, programs, shapes
from jaxrl_llm.plan.footprint import Footprint
from jaxrl_llm.plan.slices import Slice
from tests import tiny

POD_CONFIGS = {  # With the published number of parameters.
    "qwen3_1_7b_v5e_8": 1_720_574_976,
    "llama3_8b_v6e_16": 8_030_261_248,
    "qwen3_30b_a3b_v5p_64": 30_532_122_624,
    "llama3_70b_v5p_256": 70_553_706_496,
}


@pytest.mark.parametrize("name", POD_CONFIGS)
def test_a_shipped_config_has_its_models_shape_and_names_its_slice(name):
    config = load_config(name)
    assert name in named_configs()
    assert config.max_new_tokens >= 4096
    assert name.endswith(Slice.named(config.mesh.topology).name.replace("-", "_"))
    assert config.model.name in shapes.KNOWN
    weights = jax.tree.leaves(Decoder(shapes.read_shape(config.model.name)).weights)
    assert sum(jax.ShapeDtypeStruct(weight.shape, "float32").size for weight in weights) == POD_CONFIGS[name]


@pytest.mark.cases(slow=["qwen3_30b_a3b_v5p_64"])
@pytest.mark.parametrize("name", POD_CONFIGS)
def test_a_shipped_config_sizes_itself_to_fit_by_count_and_lowers_for_a_tpu(name):
    config, defaults = load_config(name), load_config("grpo")
    assert (config.speed, config.mesh.sampling_tensor) == (defaults.speed, defaults.mesh.sampling_tensor)
    found = json.loads(subprocess.check_output([sys.executable, "-m", "tests.plan.pods", name]))
    assert found["fits"]
    assert found["mesh"]["sampling_tensor"] > 0, "FSDP would gather the weights for each token"
    assert found["speed"]["slots"] == config.prompts_per_step * config.group_size
    assert min(found["kernel_calls"].values()) > 0


@pytest.mark.repeated
def test_the_int8_sampler_lowers_for_a_tpu():
    command = [sys.executable, "-m", "tests.plan.pods", "qwen3_1_7b_v5e_8", "int8_sampler"]
    found = json.loads(subprocess.check_output(command))
    assert found["fits"] and found["kernel_calls"]["sampler"] > 0


@pytest.mark.parametrize(
    ("name", "shape"),
    [("v5e-8", (2, 4)), ("v5litepod-16", (4, 4)), ("v4-8", (2, 2, 1)), ("v5p-64", (2, 4, 4)), ("v5p-256", (4, 4, 8))],
)
def test_a_slice_has_the_shape_that_google_gives_it(name, shape):
    assert Slice.named(name).shape == shape


@pytest.mark.parametrize("name", ["v5e", "b200-8", "h100-3", "v5e-12", "v5p-4", "v6e-512"])
def test_a_slice_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match=name):
        Slice.named(name)


def test_collectives_count_once_for_each_turn_of_the_loops_round_them():
    layout = parallel.Layout(parallel.make_mesh())

    def total(x):
        return layout.per_shard(lambda x: x, [(x, ("rows",))], (), sum_over=("rows",))

    def program(x, turns):
        def layers(_, x):
            with jax.named_scope("layers_x3"):
                return jax.lax.fori_loop(0, turns, lambda _, x: x * total(x), x)

        with jax.named_scope("tokens"):
            return jax.lax.fori_loop(0, turns, layers, x)

    text = jax.jit(program).lower(jnp.ones((4, 10), device=layout.sharding((4,), ("rows",))), 2).compile().as_text()
    assert sum(x.times * x.collective_bytes for x in hlo.Module(text).kernels({"tokens": 7})) == 7 * 3 * 2 * 40


@pytest.fixture
def ranked(tmp_path):
    """On the simulated devices, as if they were one host of v5e chips."""
    shape = dict(hidden_size=4096, intermediate_size=16384, num_hidden_layers=4, num_attention_heads=4)
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | shape))
    settings = {"model.name": tmp_path, "model.dtype": "bfloat16", "data.max_prompt_tokens": 64}
    return lambda name, changes=(): rank(
        load_config(name, settings | dict(changes)), Slice.named("v5e-4"), jax.devices()
    )


@pytest.mark.slow
def test_placements_are_ranked_by_their_estimates_after_their_memory(ranked):
    # With the sizes left open, the memory that a placement frees would buy a larger cache and less recomputation.
    found = ranked(
        "ppo_separate", {"speed.remat": "full", "speed.microbatch_tokens": 2048, "speed.cache_tokens": 20000}
    )
    fitting = [x["step_s"] for x in found if x["may_fit"]]
    assert 1 < len(fitting) < len(found)
    assert [x["step_s"] for x in found[: len(fitting)]] == sorted(fitting)
    by_place = {tuple(x["config"].get(f"placement.{name}") for name in ("sampler", "critic")): x for x in found}
    shared, offloaded, apart = by_place[None, None], by_place[None, "host"], by_place[2, None]
    assert shared["config"]["mesh.sampling_tensor"] > 0, "FSDP would gather the weights for each token"
    assert shared["step_s"] == pytest.approx(shared["sample_s"] + shared["update_s"])
    assert apart["step_s"] == pytest.approx(max(apart["sample_s"], apart["update_s"] + apart["transfer_s"]))
    assert offloaded["least_bytes_per_chip"] < shared["least_bytes_per_chip"]
    assert offloaded["step_s"] > shared["step_s"]
    assert offloaded["flops"] == pytest.approx(shared["flops"])
    assert "Too large: --config.placement" in describe_ranking({"placements": found})


@pytest.mark.slow
def test_a_tower_and_its_pixels_are_planned(seeing_folders):
    settings = {"model.name": seeing_folders["idefics3"], "data.max_prompt_tokens": 32, "max_new_tokens": 8}
    frozen, trained = (
        workloads(load_config("grpo", settings | {"model.train_tower": trains}), jax.devices()[:1])[0]
        for trains in (False, True)
    )
    tower_bytes = bytes_per_device(trained.state.params[TOWER])
    held = [Footprint(x).memory["always"]["optimiser state"] for x in (frozen, trained)]
    assert held[1] - held[0] == 2 * tower_bytes > 0
    assert trained.batch.images.pixels.size >= trained.prompts * 32 * 4 * 4 * 3, "a prompt may be all images"
    assert programs.trace_update(trained).out_info[0].state.params[TOWER]


@pytest.mark.slow
def test_episodes_on_the_host_are_planned_from_their_programs(tmp_path, monkeypatch):
    settings = {"model.name": tiny.write_model(tmp_path, num_hidden_layers=1), "data.max_prompt_tokens": 32}
    config = load_config("grpo", settings | {"algorithm.environment": "Tools([calculator])", "max_new_tokens": 16})
    monkeypatch.setattr(Slice, "devices", lambda target: jax.devices()[:1])
    found = plan(config, Slice.named("h100-1")).summary()
    assert found["fits"] and found["compiled"]
    assert found["memory"]["sampling"]["KV cache"] > 0
    assert found["estimate"]["sample_s"] > 0
