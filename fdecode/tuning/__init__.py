"""Snapshots of modules, laid out for fast inference."""
