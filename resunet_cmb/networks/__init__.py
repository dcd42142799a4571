"""The paper's network and our guided one. Only `guide` and `canvas` work without Keras."""
