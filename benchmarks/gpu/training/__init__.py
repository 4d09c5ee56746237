"""The training part of the GPU check: short runs that are watched from inside, and then judged."""
