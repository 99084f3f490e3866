"""Scoring a model, or a folder of masks, against a manifest."""
