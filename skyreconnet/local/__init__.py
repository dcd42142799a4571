"""The Gaussian fill of a survey's image, hole by hole."""
