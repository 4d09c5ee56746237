"""The command line: Hydra, sweeps, signals and exit statuses."""
