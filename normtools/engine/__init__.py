"""The one pass engine behind recalibration, drift and the fitted swap."""
