"""Plan a model call, build its inputs, and run it."""
