"""Logits processors and stops: pure functions of the state."""
