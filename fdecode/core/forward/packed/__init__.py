"""Packed calls: the tokens that any rows lack run as one sequence, with no padding and nothing twice."""
