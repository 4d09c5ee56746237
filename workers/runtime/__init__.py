"""The devices and libraries that a worker's process runs on."""
