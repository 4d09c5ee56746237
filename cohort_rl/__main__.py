import sys

from cohort_rl import main

sys.exit(main())
