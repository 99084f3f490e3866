"""Figures and single-file HTML pages, from plain arrays and tables."""
