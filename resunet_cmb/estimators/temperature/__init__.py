"""What temperature adds to an estimate from polarization."""
