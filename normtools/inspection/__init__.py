"""Read-only operations: inspect, drift and diff."""
