"""Tensors to files and back: capturing a state dict, writing it, and reading ours and stock's."""
