"""Refuse a transformers that is too old. It is optional, so pip does not hold it to the version that we declare."""

from normtools.errors import ModelError

# Before this, from_pretrained ignores the guard in config_edits.py, and gives an edited model uninitialised statistics.
OLDEST_TRANSFORMERS = (5, 6)


def require_supported_transformers() -> None:
    """Raise if the installed transformers cannot save and guard the models that we change."""
    import transformers

    version = transformers.__version__
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRANSFORMERS:
        oldest = ".".join(map(str, OLDEST_TRANSFORMERS))
        raise ModelError(
            f"transformers {version} is too old for normtools to load, edit or save its models; "
            f"get {oldest} or later: pip install --upgrade transformers"
        )
