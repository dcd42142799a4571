"""Measuring a trained model on skies that it has never seen."""
