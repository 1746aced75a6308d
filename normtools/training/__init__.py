"""Watch BatchNorm inside the user's own training loop."""
