"""Encoders of images, and their preprocessing."""
