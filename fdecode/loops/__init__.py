"""Loops over any step."""
