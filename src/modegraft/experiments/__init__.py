"""Generated systems and the experiments that run on them."""
