"""The keys a user can set, and how recipes and overrides combine."""
