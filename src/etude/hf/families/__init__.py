"""One table for each model family, from `transformers`' config fields and tensor names to Etude's."""
