"""The command line: `python -m collectives bench`."""

import argparse
import sys

from collectives._bench import command as bench


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m collectives")
    commands = parser.add_subparsers(required=True, metavar="command")
    bench.configure(commands.add_parser("bench", help="time the collectives beside jax.lax"))
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
