"""The guided network, which is ours. Only `guide` and `canvas` work without Keras."""
