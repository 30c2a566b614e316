"""`python -m jsk_dl_perception`."""

import sys

from jsk_dl_perception.cli.main import main

sys.exit(main())
