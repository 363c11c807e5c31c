"""Saved models: tensors in safetensors, and their layout as JSON beside them."""
