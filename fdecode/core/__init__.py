"""The state, the model, and the pure functions between them."""
