"""`etude sweep`: trying settings as ordinary runs. Start reading at `Sweeper.run`, in `sweeper.py`."""
