"""Meshes, the one table that says how arrays are laid over them, and what hosts tell each other."""

from jaxrl_llm.parallel import dispatch_lock as dispatch_lock
from jaxrl_llm.parallel import hosts
from jaxrl_llm.parallel.layout import AXIS_RULES
from jaxrl_llm.parallel.layout import Axes as Axes
from jaxrl_llm.parallel.layout import Layout as Layout
from jaxrl_llm.parallel.mesh import (
    default_mesh,
    make_mesh,
)
from jaxrl_llm.parallel.mesh import halves as halves
from jaxrl_llm.parallel.mesh import mesh_sizes as mesh_sizes
from jaxrl_llm.parallel.mesh import split_devices as split_devices
from jaxrl_llm.parallel.moving import moved as moved

__all__ = [
    "AXIS_RULES",
    "default_mesh",
    "hosts",
    "make_mesh",
]
