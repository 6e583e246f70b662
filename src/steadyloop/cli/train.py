"""`steadyloop train`: run a recipe, with one flag for each of its settings."""

from __future__ import annotations

import argparse
import importlib

from steadyloop.parsing import ConfigParser
from steadyloop.recipes.settings import ImageConfig

RECIPES = {"image": ImageConfig}
"""The settings of each module in `steadyloop.recipes` that has a `train(cfg, folder, fresh=...)`."""


def examples(recipe: str) -> str:
    return (
        "examples:\n"
        f"  steadyloop train {recipe}                    train, or continue after a kill\n"
        f"  steadyloop train {recipe} --lr 1e-3 --fresh  move that run aside and start over"
    )


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser(
        "train",
        help="train one of the recipes, or continue its run",
        description="Train one of the recipes. If its folder holds a run, that run continues.",
        epilog=examples("image"),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    recipes = parser.add_subparsers(title="recipes", required=True, parser_class=ConfigParser)
    for name, config in RECIPES.items():
        recipe = recipes.add_parser(
            name,
            help=config.__doc__,
            description=config.__doc__,
            epilog=examples(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        recipe.set_defaults(run=_run, recipe=name)
        recipe.add_argument(
            "--folder", default=f"runs/{name}", metavar="DIR", help="the run's folder (default: %(default)s)"
        )
        recipe.add_argument("--fresh", action="store_true", help="move an existing run aside and start over")
        recipe.add_config(config)


def _run(arguments: argparse.Namespace) -> None:
    cfg = arguments.settings.build()
    recipe = importlib.import_module(f"steadyloop.recipes.{arguments.recipe}")
    recipe.train(cfg, arguments.folder, fresh=arguments.fresh)
