import click


@click.command("recipe")
@click.argument("file", type=click.Path(readable=False))
def command(file: str) -> None:
    """Print Python that makes a saved model's edits with torch alone.

    It defines edit(model), so that the weights load without normtools.

    \b
    Example:
      normtools recipe swapped.safetensors > edit.py
    """
    from normtools.checkpoints.recipe import recipe

    click.echo(recipe(file), nl=False)
