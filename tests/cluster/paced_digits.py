"""`python -m tests.cluster.paced_digits FOLDER ARGUMENTS` is `python -m experiments digits ARGUMENTS`, slowed down.

Each step takes half a second until FOLDER holds a file named `hurry`, and adds a line to `steps` there.
"""

import sys
import time
from pathlib import Path

import jaxpar
from experiments.digits.experiment import Digits
from experiments.shared.cli import main


class Pace(jaxpar.Callback):
    def on_step(self, trainer, logs):
        if jaxpar.cluster.rank() == 0:
            with (folder / "steps").open("a") as file:
                print(trainer.step, jaxpar.cluster.world_size(), time.time(), file=file)
        if not (folder / "hurry").exists():
            time.sleep(0.5)


if __name__ == "__main__":
    folder, sys.argv[1] = Path(sys.argv[1]), "digits"
    Digits.trainer_options = lambda self: {"callbacks": [Pace()]}
    sys.exit(main())
