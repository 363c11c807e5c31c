"""The stable modal bottleneck: numerics that know nothing of hosts."""
