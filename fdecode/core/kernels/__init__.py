"""Triton kernels, from tensors to tensors. Only `triton/` imports Triton, and that is imported on first use."""
