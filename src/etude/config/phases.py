"""Runs in several phases. Each is the run's config with a few keys changed."""

from etude.config.keys import LENGTH_KEYS, flatten, settings_of, updated
from etude.config.schema import Config
from etude.errors import ConfigError

_CHANGEABLE = ("data.seq_len", "train.batch_size", "optim.", "objective.", *LENGTH_KEYS)
MOST_PHASES = 256


def differs_by_phase(key: str) -> bool:
    return key.startswith(_CHANGEABLE) and not key.endswith(".name")


def phase_configs(config: Config) -> list[Config]:
    return [phase_config(config, index) for index in range(len(config.phases or ()) or 1)]


def phase_config(config: Config, index: int) -> Config:
    """A branch has no phases, but keeps the number of its parent's, which orders its data."""
    if not config.phases:
        return config
    if len(config.phases) > MOST_PHASES:
        raise ConfigError(f"phases has {len(config.phases):,} entries, and the limit is {MOST_PHASES}.")
    if not 0 <= index < len(config.phases):
        raise ConfigError(
            f"The checkpoint's state.json is in phase {index + 1}, which the run does not have."
        )
    changes = flatten(config.phases[index])
    try:
        share = changes.pop("share", None)
        for key in changes:
            if not differs_by_phase(key):
                raise ConfigError(
                    f"{key} cannot change. Lengths, batch size, rates and the objective's options can."
                )
        if (share is None) != any(key in changes for key in LENGTH_KEYS):
            raise ConfigError("give its length as one of share, train.steps, train.epochs and train.tokens.")
        for key, whole in settings_of(config).items():
            if share is not None and key in LENGTH_KEYS and whole is not None:
                start = whole * sum(
                    _fraction(other["share"]) for other in config.phases[:index] if "share" in other
                )
                part = whole * _fraction(share)
                changes[key] = part if key == "train.epochs" else max(1, round(start + part) - round(start))
        return updated(config, changes)
    except (ConfigError, OverflowError) as error:
        raise ConfigError(f"Phase {index + 1} in phases: {error}") from None


def _fraction(share: float | str) -> float:
    try:
        if 0 < float(share) <= 1:
            return float(share)
    except (TypeError, ValueError):
        pass
    raise ConfigError(f"share={share} should be above 0 and at most 1.")
