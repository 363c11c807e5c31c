"""The observability regularizer: numerics that know nothing of hosts."""
