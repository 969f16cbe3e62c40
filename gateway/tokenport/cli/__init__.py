"""The `tokenport` command."""

import gc

from tokenport_adapters._common.frozen_imports import frozen_imports


def main() -> None:
    try:
        # Imported here, so that Ctrl-C in the first moments prints no traceback either.
        with frozen_imports():
            from tokenport.cli.commands import app
        # By default, passes come so often that each finds little but open requests.
        gc.set_threshold(10_000, 5, 10)
        app(prog_name="tokenport")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
