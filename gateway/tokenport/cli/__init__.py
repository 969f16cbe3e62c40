"""The `tokenport` command."""

import gc


def main() -> None:
    try:
        gc.disable()
        # Imported here, so that Ctrl-C in the first moments prints no traceback either.
        from tokenport.cli.commands import app

        # Modules live to the end, and a pass over them would stall every stream.
        gc.freeze()
        # By default, passes come so often that each finds little but open requests.
        gc.set_threshold(10_000, 5, 10)
        gc.enable()
        app(prog_name="tokenport")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
