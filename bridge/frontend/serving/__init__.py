"""Compiles saved inference models, and serves them through Paddle's Predictor."""
