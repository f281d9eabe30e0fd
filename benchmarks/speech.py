"""Pre-training on the spoken digits' training clips, and what that is worth on their test clips."""

import argparse
import tempfile
import time
from pathlib import Path

import etude
from benchmarks.process import machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="has train.csv and test.csv, of audio, label and speaker")
    parser.add_argument("recipes", nargs="*", default=["tera", "mockingjay"])
    parser.add_argument("--seeds", type=int, default=3, help="for fine-tuning")
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    arguments = parser.parse_args()
    print(machine())
    train, test = arguments.digits / "train.csv", arguments.digits / "test.csv"
    with tempfile.TemporaryDirectory() as scratch:
        data, runs = (
            {"train": train, "test": test, "cache": Path(scratch, "cache")},
            arguments.keep or Path(scratch),
        )
        for recipe in arguments.recipes:
            started = time.perf_counter()
            run = etude.train(recipe, data=data, out=runs / recipe, quiet=True)
            errors = run.metrics["test/span_mae"], run.metrics["test/copy_mae"]
            print(f"{recipe}: {run.step} steps in {time.perf_counter() - started:.0f} s")
            print("  error in the spans {:.3f}; copying the nearest frame {:.3f}".format(*errors), flush=True)
            for column in ("label", "speaker"):
                found = etude.eval(run, "probe", test, fit_on=train, label_column=column, quiet=True)
                scores = [f"{name} {value:.1%}" for name, value in found.items() if name.endswith("accuracy")]
                print(f"  probe of {column}: {', '.join(scores)}", flush=True)
            starts = {"fine-tuned": {"pretrained": run}, "frozen": {"pretrained": run, "freeze": "all"}}
            for title, model in starts.items():
                tuned = (
                    etude.train(
                        "classify",
                        data=data,
                        model=model,
                        seed=seed,
                        out=runs / f"{recipe} {title} {seed}",
                        quiet=True,
                    )
                    for seed in range(arguments.seeds)
                )
                scores = [f"{each.metrics['test/accuracy']:.1%}" for each in tuned]
                print(f"  classify, {title}: {', '.join(scores)}", flush=True)


if __name__ == "__main__":
    main()
