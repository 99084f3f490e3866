"""The bundles that ship with medisent: their settings, and the configs that hold them."""
