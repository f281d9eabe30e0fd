"""The exit statuses of a run that paused."""

from etude.parallel.environment import under_torchrun

INTERRUPTED = 130
_TRY_AGAIN = 75


def status_of_pause(reason: str | None) -> int:
    if reason == "interrupt":
        return INTERRUPTED
    # torchrun takes any other status for a crash, and would restart the workers.
    return _TRY_AGAIN if reason in ("signal", "max_minutes") and not under_torchrun() else 0
