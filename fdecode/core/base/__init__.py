"""Errors, shapes, conversion, pytrees and tracing: helpers that know nothing of decoding."""
