"""One GRPO step of real size on the accelerator at hand, with random weights and no network.

python -m benchmarks.accelerator
"""
