from etude import api
from etude.cli.arguments import Overrides, Recipe, settings_from
from etude.reporting.text import printable


def command(recipe: Recipe, overrides: Overrides = None) -> None:
    """Tokenize the data, or compute its features, ahead of a job. `train` does this itself if need be."""
    for split, sources in api.prepare(recipe, **settings_from(overrides)).items():
        for name, source in sources.items():
            if "rows" in source:
                print(printable(f"{split}/{name}: {source['rows']:,} rows"))
            else:
                print(
                    printable(f"{split}/{name}: {source['tokens']:,} tokens in {' '.join(source['stores'])}")
                )
