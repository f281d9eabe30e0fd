"""Short recordings of hums, whose pitch a tiny model can learn to tell."""

import csv
from pathlib import Path

import numpy as np
import pytest

PITCHES = {"low": 180, "middle": 520, "high": 1500}


def hum(pitch, seconds, rate=16000, seed=0):
    """It fades as a hiss swells, which sets its bands apart even when each band is normalised."""
    random, time = np.random.default_rng(seed), np.arange(round(seconds * rate)) / rate
    tone = sum(np.sin(2 * np.pi * pitch * k * time) / k for k in (1, 1.2, 1.4))
    swell = 100 ** (time / seconds - 1)
    return (0.003 / swell * tone + 0.03 * swell * random.standard_normal(len(time))).astype(np.float32)


def write_wave(path, wave, rate=16000, **options):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    pytest.importorskip("soundfile").write(path, wave, rate, **options)
    return path


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return Path(path).absolute()


def table(folder, count=140, seed=0):
    """Of clips from 0.1 to 0.4 seconds, each in a folder named after its label."""
    folder, random, rows = Path(folder), np.random.default_rng(seed), []
    for index in range(count):
        label = list(PITCHES)[index % 3]
        wave = hum(PITCHES[label] * random.uniform(0.95, 1.05), random.uniform(0.1, 0.4), seed=index)
        write_wave(folder / (name := f"clips/{label}/{index:03}.wav"), wave)
        rows.append({"audio": name, "label": label, "speaker": f"s{index % 7}"})
    return write_csv(folder / "hums.csv", rows)
