import sys

from trainer.rescore import main

if __name__ == "__main__":
    sys.exit(main())
