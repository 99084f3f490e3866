"""One module for each method: which losses update which modules."""
