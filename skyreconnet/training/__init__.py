"""Training either network: its maps, masks, loss and recipe, and scoring the result."""
