"""What a trained bundle does for a user."""
