"""Training either network: where the skies come from, the two presets, and the report."""
