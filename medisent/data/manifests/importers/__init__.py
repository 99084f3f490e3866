"""Manifests for public data sets and common layouts, each driven by a descriptor."""
