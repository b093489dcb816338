"""Padded calls, of shape `[batch, n]`, for the models and the inputs that cannot be packed."""
