"""The `medisent` command."""
