"""Giving a run the split that it must keep: its own when it resumes, or that of the run it goes on from."""

from pathlib import Path

from etude.assembly.resolve import find_source_run
from etude.config.schema import OWN_OBJECTIVE, Config
from etude.config.settings import DATA_KEYS, to_settings, with_settings
from etude.data.dataset import DatasetBuilder
from etude.data.io.cache import Cache
from etude.data.splits import TEST, VALID, SplitFile
from etude.errors import ConfigError, DataError, InputError
from etude.objectives.registry import find_objective, list_variants
from etude.runs.run_folder import RunFolder
from etude.utils.files import MANIFEST, SPLIT_FILE, display_path
from etude.utils.logging import logger, silenced


def keep_own_split(raw: DatasetBuilder, run: RunFolder, config: Config) -> None:
    """Have the data of a run that has begun split as it was at the start."""
    if (digest := run.record().split) is None:
        raw.split_by_position()
    elif stored := _stored_split(run.path, digest, config):
        raw.keep_split(stored)
    else:
        raise InputError(
            f"{display_path(run.path / SPLIT_FILE)} is missing or damaged, so what the run "
            "holds out is not known. "
            "Put it back, or start again with --overwrite."
        )


def keep_parents_split(raw: DatasetBuilder, config: Config, parent: RunFolder) -> None:
    """Have a branch hold out what its parent did, and nothing that the parent trained on.

    `parent` is the folder of the checkpoint that it branches from.
    """
    split = _split_of(parent, raw, config)
    if raw.draws_held_out_data:
        remedy = "Give data.valid and any data.test files of their own, or set them to 0."
        if split is None:
            raise ConfigError(
                "train.branch_from has no record of its split here, and its data is not as it was, so what "
                "it trained on is not known. Put its data back as it was, and name new files as another "
                f"source in data.train. Or: {remedy}"
            )
        if key := _key_against_keeping(raw, config, parent):
            raise ConfigError(
                f"A branch holds out what its parent did, so on the same data it cannot change {key}. "
                + remedy
            )
    raw.keep_split(split)


def keep_models_split(raw: DatasetBuilder, config: Config, model: str) -> None:
    """Where a starting model or a teacher comes from a run, keep that run's data on its side."""
    earlier = find_source_run(Path(model))
    if earlier is None:
        return
    if raw.labelled and earlier.config().objective.name in list_variants(OWN_OBJECTIVE):
        return  # pre-training has seen no labels, so it gives away no answer
    key = _key_against_keeping(raw, config, earlier) if raw.draws_held_out_data else None
    if key:
        logger.warning(
            f"{model} was trained on this data with another {key}, so part of what is held out now "
            "is known to it, and the scores will flatter the model"
        )
    redrawn = _drawn_splits(config) & _drawn_splits(earlier.config())
    raw.keep_split(_split_of(earlier, raw, config), sorted({VALID, TEST} - redrawn) if key else None)


def _drawn_splits(config: Config) -> set[int]:
    """The splits that a run takes out of `data.train`. Validation is one of them by default."""
    shares = {VALID: 1.0 if config.data.valid is None else config.data.valid, TEST: config.data.test}
    return {split for split, share in shares.items() if isinstance(share, float) and share}


def _key_against_keeping(raw: DatasetBuilder, config: Config, earlier: RunFolder) -> str | None:
    """Name a key that asks for another split of a source that the earlier run had too."""
    sources = [{own[0] for own in data["data.train"]} for data in (raw.fingerprints(), earlier.record().data)]
    if not sources[0] & sources[1]:
        return None
    now, before = to_settings(config), to_settings(earlier.config())
    keys = ["data.documents"]
    if sources[0] <= sources[1]:  # else these apply to the new data
        drawn = [key for key in ("data.valid", "data.test") if isinstance(now[key], float) and now[key]]
        keys += [
            "data.split_seed",
            "data.group_column",
            *drawn,
            *(["data.valid"] if now["data.valid"] is None else []),
        ]
    return next((key for key in keys if now[key] != before[key]), None)


def _split_of(earlier: RunFolder, raw: DatasetBuilder, config: Config) -> SplitFile | None:
    """Find the record of a run or a checkpoint. Failing that, make it again from that run's data."""
    record, before = earlier.record(), earlier.config()
    run = earlier.path.absolute()
    run = run.parents[1] if (run / MANIFEST).is_file() and len(run.parents) > 1 else run
    if record.split and (stored := _stored_split(run, record.split, config)):
        return stored
    now, prints = to_settings(config), raw.fingerprints()
    moved = {key: now[key] for key in DATA_KEYS if key in prints and prints[key] == record.data.get(key)}
    before = with_settings(before, moved | {"data.cache": config.data.cache})
    before = before if record.split else with_settings(before, {"data.encoding": config.data.encoding})
    try:
        with silenced():
            again = find_objective(before.objective.name).open_data(before)
            if any(record.data.get(key) != value for key, value in again.fingerprints().items()):
                return None
            if record.split is None:
                again.split_by_position()
            return again.split if record.split in (None, again.split.digest) else None
    except (ConfigError, DataError):  # its data has gone, or its objective's code
        return None


def _stored_split(run: Path, digest: str, config: Config) -> SplitFile | None:
    path = run / SPLIT_FILE
    intact = path.is_file() and Cache(config.data.cache).digest(path) == digest
    return SplitFile(path, digest) if intact else None
