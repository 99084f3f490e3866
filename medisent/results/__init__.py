"""The results folder: masks and their records, and the tables and pages that show them."""
