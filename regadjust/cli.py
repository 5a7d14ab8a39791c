"""The `regadjust` command: thin calls into the library."""

import argparse
import sys
from collections.abc import Sequence

import regadjust as ra


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="regadjust", description=ra.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="compare the methods on a simulated experiment")
    for name, purpose in (("fit", "estimate the effects"), ("compare", "set the methods side by side")):
        command = commands.add_parser(name, help=purpose)
        command.add_argument("file")
        command.add_argument("formula")
        command.add_argument("--treatment", required=True)
        for option in ("--control", "--unit", "--cluster", "--se"):
            command.add_argument(option)
        command.add_argument("--missing-outcome", default="error")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "demo":
            print("Simulated data: a search-layout test of 10,000 users with a true effect of 3.\n")
            experiment = ra.Experiment(ra.datasets.search_experiment(), treatment="variant")
            print(experiment.compare("search_rate ~ variant + pre_search_rate"))
        else:
            design = {
                key: getattr(given, key)
                for key in ("treatment", "control", "unit", "cluster", "missing_outcome")
            }
            print(getattr(ra.Experiment(given.file, **design), given.command)(given.formula, se=given.se))
    except ra.RegadjustError as refusal:
        print(f"regadjust: {refusal}", file=sys.stderr)
        return 1
    return 0
