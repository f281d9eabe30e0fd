"""Keeping held-out data held out: a run takes its split from its own start, or from the run it builds on."""

from pathlib import Path

from etude.config.schema import OWN_OBJECTIVE, Config
from etude.config.settings import DATA_KEYS, to_settings, with_settings
from etude.data.dataset import DatasetBuilder
from etude.data.io.cache import Cache
from etude.data.splits import TEST, VALID, SplitFile
from etude.errors import ConfigError, DataError, InputError
from etude.objectives.registry import find_objective, list_variants
from etude.runs.run_folder import RunFolder, is_export
from etude.utils.files import MANIFEST, SPLIT_FILE, display_path
from etude.utils.logging import logger, silenced


def keep_own_split(builder: DatasetBuilder, run: RunFolder, config: Config) -> None:
    """Split the data of a run that resumes as it was split at the start."""
    digest = run.record().split
    if digest is None:
        builder.split_by_position()
    elif stored := _stored_split(run.path, digest, config):
        builder.keep_split(stored)
    else:
        raise InputError(
            f"{display_path(run.path / SPLIT_FILE)} is missing or damaged, so what the run holds out "
            "is not known. Put it back, or start again with --overwrite."
        )


def keep_parents_split(builder: DatasetBuilder, config: Config, parent: RunFolder) -> None:
    """Have a branch hold out what its parent did, and nothing that the parent trained on.

    `parent` is the folder of the checkpoint that it branches from.
    """
    split = _recover_split(parent, builder, config)
    if builder.draws_held_out_data:
        remedy = "Give data.valid and any data.test files of their own, or set them to 0."
        if split is None:
            raise ConfigError(
                "train.branch_from has no record of its split here, and its data is not as it was, so what "
                "it trained on is not known. Put its data back as it was, and name new files as another "
                f"source in data.train. Or: {remedy}"
            )
        if key := _find_conflicting_key(builder, config, parent):
            raise ConfigError(
                f"A branch holds out what its parent did, so on the same data it cannot change {key}. "
                + remedy
            )
    builder.keep_split(split)


def keep_models_split(builder: DatasetBuilder, config: Config, model: str) -> None:
    """If a starting model or a teacher comes from a run, keep each of that run's rows in the same split."""
    earlier = find_source_run(Path(model))
    if earlier is None:
        return
    if builder.labelled and earlier.config().objective.name in list_variants(OWN_OBJECTIVE):
        return  # pre-training has seen no labels, so it gives away no answer
    key = _find_conflicting_key(builder, config, earlier) if builder.draws_held_out_data else None
    if key:
        logger.warning(
            f"{model} was trained on this data with another {key}, so part of what is held out now "
            "is known to it, and the scores will flatter the model"
        )
    redrawn = _drawn_splits(config) & _drawn_splits(earlier.config())
    kept = sorted({VALID, TEST} - redrawn) if key else None
    builder.keep_split(_recover_split(earlier, builder, config), kept)


def find_source_run(model: Path) -> RunFolder | None:
    """Return the folder with the config and record of the run that made a model, if there is one.

    That is a checkpoint's own folder, or an export's parent. A model that was copied elsewhere has none.
    """
    model = model.absolute()
    if (model / MANIFEST).is_file():
        run = RunFolder(model)
        return run if run.config_file.is_file() else None
    run = RunFolder(model.parent)
    return run if run.exists and model.name in filter(is_export, run.record().exports) else None


def _drawn_splits(config: Config) -> set[int]:
    """Return the splits that a run takes out of `data.train`. Validation is one of them by default."""
    shares = {VALID: 1.0 if config.data.valid is None else config.data.valid, TEST: config.data.test}
    return {split for split, share in shares.items() if isinstance(share, float) and share}


def _find_conflicting_key(builder: DatasetBuilder, config: Config, earlier: RunFolder) -> str | None:
    """Return a key that asks for another split of a source that the earlier run had too."""
    sources = {source[0] for source in builder.fingerprints()["data.train"]}
    earlier_sources = {source[0] for source in earlier.record().data["data.train"]}
    if not sources & earlier_sources:
        return None
    now, before = to_settings(config), to_settings(earlier.config())
    keys = ["data.documents"]
    if sources <= earlier_sources:  # else these apply to the new data
        drawn = [key for key in ("data.valid", "data.test") if isinstance(now[key], float) and now[key]]
        keys += ["data.split_seed", "data.group_column", *drawn]
        if now["data.valid"] is None:
            keys.append("data.valid")
    return next((key for key in keys if now[key] != before[key]), None)


def _recover_split(earlier: RunFolder, builder: DatasetBuilder, config: Config) -> SplitFile | None:
    """Find the split file of a run or a checkpoint. Failing that, make it again from that run's data."""
    record, before = earlier.record(), earlier.config()
    run = earlier.path.absolute()
    run = run.parents[1] if (run / MANIFEST).is_file() and len(run.parents) > 1 else run
    stored = _stored_split(run, record.split, config) if record.split else None
    if stored:
        return stored
    now, digests = to_settings(config), builder.fingerprints()
    moved = {key: now[key] for key in DATA_KEYS if key in digests and digests[key] == record.data.get(key)}
    before = with_settings(before, moved | {"data.cache": config.data.cache})
    before = before if record.split else with_settings(before, {"data.encoding": config.data.encoding})
    try:
        with silenced():
            rebuilt = find_objective(before.objective.name).open_data(before)
            if any(record.data.get(key) != value for key, value in rebuilt.fingerprints().items()):
                return None
            if record.split is None:
                rebuilt.split_by_position()
            return rebuilt.split if record.split in (None, rebuilt.split.digest) else None
    except (ConfigError, DataError):  # its data has gone, or its objective's code
        return None


def _stored_split(run: Path, digest: str, config: Config) -> SplitFile | None:
    path = run / SPLIT_FILE
    intact = path.is_file() and Cache(config.data.cache).digest(path) == digest
    return SplitFile(path, digest) if intact else None
