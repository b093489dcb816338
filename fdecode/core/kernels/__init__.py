"""Triton kernels, from tensors to tensors. Only the modules in `triton/` import Triton, and only after `trial.py`."""
