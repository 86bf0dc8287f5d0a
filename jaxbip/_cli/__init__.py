"""The `jaxbip` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from . import hierarchy, study


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 2 for wrong options, 1 for work that is refused or fails, and 130 on Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="jaxbip", description="Bayesian inverse problems with random forward models."
    )
    parser.add_argument("--version", action="version", version=version("jaxbip"))
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (study, hierarchy):
        module.add_to(commands)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except argparse.ArgumentTypeError as error:
        parser.error(str(error))
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(1, f"jaxbip: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "jaxbip: interrupted\n")
