"""Keep padding out of the statistics: follow the masks through a forward, and check where they ended up."""
