"""Faster replacements for linear layers and norms."""
