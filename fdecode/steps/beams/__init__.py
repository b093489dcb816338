"""The beam family: one step, and several ways to score and pick."""
