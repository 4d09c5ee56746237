"""Entry points, configuration and the training loop."""

from trainer.base import shadowing

shadowing.import_packages()
