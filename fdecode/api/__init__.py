"""The entry points that serve any kind of model."""
