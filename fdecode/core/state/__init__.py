"""`State` and its parts."""
