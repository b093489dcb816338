"""Check what the user gives, and build the first state."""
