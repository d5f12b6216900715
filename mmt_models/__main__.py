import sys

from mmt_models.tools.cli import main

sys.exit(main())
