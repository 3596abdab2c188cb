import sys

from ampbridge.cli import main

sys.exit(main())
