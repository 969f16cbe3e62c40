"""The `tokenport` command."""


def main() -> None:
    try:
        # Imported here, so that Ctrl-C in the first moments prints no traceback either.
        from tokenport.cli.commands import app

        app(prog_name="tokenport")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
