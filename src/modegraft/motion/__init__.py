"""How a model goes from its first frames to later ones: free decay, or a closed loop."""
