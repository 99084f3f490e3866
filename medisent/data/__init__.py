"""From a manifest to batches: rows, their checks, the cache, patches and augmentation."""
