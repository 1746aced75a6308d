"""The normtools command. Nothing here is a public Python interface."""
