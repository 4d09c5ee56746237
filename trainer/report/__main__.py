import sys

from trainer.report import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
