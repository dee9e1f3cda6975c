"""Real parts for tests and benchmarks: models, vocabularies, templates and servers. All are built into a cache."""
