"""Under torchrun: train each [recipe, settings] in a JSON file, since processes are slow to start."""

import json
import sys
from pathlib import Path

import etude

if __name__ == "__main__":
    for recipe, settings in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")):
        etude.train(recipe, quiet=True, **settings)
