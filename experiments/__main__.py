import sys

from experiments.shared.cli import main

sys.exit(main())
