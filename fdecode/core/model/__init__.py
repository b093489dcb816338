"""`Model`, what it accepts, and the identity of its weights."""
