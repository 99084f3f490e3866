"""A run's folder: preparing it, its format, and the migration of older formats."""
