"""Functions of a state that make no model call."""
