"""Score a model, and judge whether a change helped."""
