"""CUDA graphs of a model's own code, for decode steps and other small calls."""
