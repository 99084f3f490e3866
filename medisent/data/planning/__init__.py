"""Surveying a manifest's scans, and choosing the settings that a user leaves open."""
