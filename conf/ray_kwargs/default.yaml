# Free-form: arguments for ray.init. With an address, even a single worker runs on that cluster.
ray_init: {}
