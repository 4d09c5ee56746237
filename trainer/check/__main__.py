import sys

from trainer.check import main

if __name__ == "__main__":
    sys.exit(main())
