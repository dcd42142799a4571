"""Training and storing networks: one runner, one `model.fit` path and one archive."""
