"""A copy of a run at an address, from which another machine can go on."""
