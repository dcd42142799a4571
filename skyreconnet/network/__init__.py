"""The paper's network and the fast one, and how they are trained. Most of it loads Keras."""
