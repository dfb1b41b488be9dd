"""A regular package, since Pgx installs one named `tests` that would otherwise be found first."""
