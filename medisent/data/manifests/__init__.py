"""Manifests: reading them, their classes and splits, and writing them for public data sets."""
