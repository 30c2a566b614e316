"""`python -m jsk_dl_perception`."""

import sys

from .cli.main import main

sys.exit(main())
