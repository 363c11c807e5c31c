"""Nonlinear steps that are fitted directly to data, and run without a host."""
