"""Run a model, look into it and change it, without leaving anything else changed."""
