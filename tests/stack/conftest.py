from tests.trainer.conftest import train

__all__ = ["train"]
