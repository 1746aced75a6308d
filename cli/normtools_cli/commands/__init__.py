"""One file per command. Each imports torch only when it runs."""
