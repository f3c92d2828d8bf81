"""A run's memory and cost, from its compiled programs: on the devices at hand, or for GPUs and TPUs without them.

Nothing is imported here, because `slices` must set the compilers' environment before JAX starts.
"""
