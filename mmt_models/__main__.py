import sys

from mmt_models.cli import main

sys.exit(main())
