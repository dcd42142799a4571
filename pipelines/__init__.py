"""The commands. Run `python -m pipelines` for a list."""
