"""From the config to the agents and tools of a run."""
