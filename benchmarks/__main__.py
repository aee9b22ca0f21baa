"""Run benchmark families and print their tables as Markdown."""

import argparse
import importlib
import os
import pkgutil
import platform
import warnings

import jax

from benchmarks import families


def main():
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="family", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--confirm", action="store_true", help="run the problems that nothing was tuned on")
    parser.add_argument("--only", default="", help="run only problems whose name contains this text")
    options = parser.parse_args()
    if unknown := set(options.families) - set(names):
        parser.error(f"unknown family {sorted(unknown)}; choose from {names}")

    warnings.simplefilter("ignore")  # loose tolerances make every solver complain
    device = jax.devices()[0].device_kind
    print(f"jax {jax.__version__}, Python {platform.python_version()}, {device}, {os.cpu_count()} cores")
    for name in options.families or names:
        importlib.import_module(f"{families.__name__}.{name}").run(options)


main()
