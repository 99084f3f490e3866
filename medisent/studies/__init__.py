"""Folds, running them, and comparing the methods."""
