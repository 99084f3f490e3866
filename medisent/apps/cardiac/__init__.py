"""Cardiac measures of a mask of the ventricles, and checks that the mask looks like a heart."""
