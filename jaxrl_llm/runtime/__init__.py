"""Where and when a step runs: a source of prompts, a collector that samples and scores, and an updater."""
