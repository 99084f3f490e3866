"""Modules that map tensors to tensors, in 2D or 3D and at any size."""
