"""Checked trajectories and the grids they are sampled on."""
