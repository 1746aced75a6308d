"""Adapters for training frameworks. Each needs its own extra."""
