"""`objective.reward`: what GRPO scores answers with. This imports no PyTorch."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from etude.config import user_code
from etude.config.fields import Section, absolute_if_local

REWARD_KEY = "objective.reward"
BUILT_IN_REWARDS = ("exact", "number")


def _absolute(name: Any) -> Any:
    return name if name in BUILT_IN_REWARDS else absolute_if_local(user_code.absolute_name(name))


class RewardConfig(Section):
    """One entry of `objective.reward`."""

    name: Annotated[str, Field(min_length=1, strict=True), BeforeValidator(_absolute)]
    weight: float = 1.0


def _as_entries(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [entry if isinstance(entry, dict | RewardConfig) else {"name": entry} for entry in entries]


Rewards = Annotated[list[RewardConfig], BeforeValidator(_as_entries), Field(min_length=1)]


def list_reward_functions(value: Any) -> list[str]:
    """Return the user's functions that the key names, from a value that is yet to be validated."""
    names = (entry.get("name") for entry in _as_entries(value))
    return [
        user_code.absolute_name(name) for name in names if isinstance(name, str) and user_code.is_code(name)
    ]
