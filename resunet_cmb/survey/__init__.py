"""Real maps: any pixels, masks and noise, cut into flat patches and put together again."""
