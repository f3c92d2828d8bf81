"""What a training step computes. All of it is pure, and knows nothing of threads, hosts or files."""
