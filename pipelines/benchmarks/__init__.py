"""The cases that `pipelines.benchmark` times."""
