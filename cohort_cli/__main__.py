import sys

from cohort_cli import main

sys.exit(main())
