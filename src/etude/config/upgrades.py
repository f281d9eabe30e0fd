"""Reading the settings of a run that began before some keys existed."""

from etude.config.keys import Settings

# What a run of format 1 did, where the default of the key says otherwise.
_FORMAT_1: Settings = {"data.segment_columns": [], "data.special_tokens": "text"}


def upgraded(stored: Settings) -> Settings:
    """Fill in the keys that stored settings lack, so that the run goes on as it began.

    A run stores every key that it knows of, so one that is absent came later.
    """
    return _FORMAT_1 | stored
