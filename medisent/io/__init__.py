"""Files in and out: volumes with their geometry, tables, and safe writing."""
