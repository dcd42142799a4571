"""The exact fill: the mean of a Gaussian field, given its seen pixels. It needs no Keras."""
