"""Quadratic estimators and their noise forecasts."""
