"""Sizes a pod config on simulated devices as if they were its TPU slice, and lowers both programs for a TPU.

It is a program of its own because the number of simulated devices is fixed when JAX starts.
"""

import json
import sys
from unittest import mock

import jax

from jaxrl_llm import kernels
from jaxrl_llm.launch import planning
from jaxrl_llm.launch.config import load_config
from jaxrl_llm.plan import footprint, programs
from jaxrl_llm.plan.slices import Slice


def lowered(name, *flags):
    config = load_config(name, {"model.dtype": "bfloat16"} | dict.fromkeys(flags, True))
    target = Slice.named(config.mesh.topology)
    jax.config.update("jax_num_cpu_devices", target.chips)
    with mock.patch.dict(kernels.backends._BY_PLATFORM, cpu=kernels.TPU):
        (workload,) = planning.workloads(config, jax.devices(), target.capacity)
    counted = footprint.Footprint(workload)
    traced = {"sampler": programs.trace_sampler(workload)[0], "update": programs.trace_update(workload)}
    texts = {phase: x.lower(lowering_platforms=("tpu",)).as_text() for phase, x in traced.items()}
    kernel_calls = {phase: text.count("tpu_custom_call") for phase, text in texts.items()}
    return dict(fits=counted.fits, memory=counted.memory, kernel_calls=kernel_calls, **counted.choices())


if __name__ == "__main__":
    print(json.dumps(lowered(*sys.argv[1:])))
