"""Steps: each moves a state forward by composing the functions of the core."""
