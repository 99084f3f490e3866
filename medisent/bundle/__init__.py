"""Bundles and run folders: their settings, their configs, and starting a run."""
