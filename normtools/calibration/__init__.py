"""Recalibration of running statistics."""
