"""From a config to the objects and settings that the lower layers take."""
