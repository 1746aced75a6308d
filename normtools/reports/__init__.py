"""Results as frozen dataclasses, with their text, JSON and HTML forms. No torch."""
