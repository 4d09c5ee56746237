"""The script that a driver process runs. See `cohort_rl/driver.py`."""

import os
import sys

if __name__ == "__main__":
    # In place of this file's folder: Cohort's packages, whatever the caller's search path would find.
    sys.path[0:1] = [os.path.dirname(os.path.dirname(os.path.realpath(__file__)))]  # noqa: PTH120
    from trainer.api.serving import serve

    serve()
