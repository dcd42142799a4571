"""Files: maps, masks and weights, tables of ℓ, and datasets."""
