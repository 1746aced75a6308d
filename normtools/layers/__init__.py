"""What norm layers are, and how to look at or edit a model safely."""
