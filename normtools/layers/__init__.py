"""What norm layers are: the catalogue, the walk over a model, our own layers, and the record of edits."""
