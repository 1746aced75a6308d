import click


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(ctx: click.Context, shell: str) -> None:
    """Print the script that sets up tab completion.

    \b
    Example:
      eval "$(normtools completion bash)"
    """
    from click.shell_completion import BashComplete, FishComplete, ZshComplete

    completer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    click.echo(completer(ctx.find_root().command, {}, "normtools", "_NORMTOOLS_COMPLETE").source())
