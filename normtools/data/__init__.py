"""Batches, images, arrays and labels."""
