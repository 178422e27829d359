"""`python -m tests.cluster.pod MODULE ARGUMENTS` runs a module as one of two hosts of a stand-in for a TPU slice.

As on a slice, no launcher's variables are set, and `jax.process_index()` isn't the id that the host joined with. JAX's
detection, which would ask a metadata server, is replaced by POD_HOST and POD_PORT.
"""

import os
import runpy
import sys

import jax
from jax._src.distributed import global_state

from jaxpar._host import patient_threads
from jaxpar._internals import bind_cpu_collectives

join = jax.distributed.initialize


def detect_and_join(**timeouts):
    host, address = int(os.environ["POD_HOST"]), f"127.0.0.1:{os.environ['POD_PORT']}"
    join(address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address, **timeouts)
    bind_cpu_collectives("127.0.0.1", patient_threads)
    global_state.process_id = 1 - host
    assert jax.process_index() == 1 - host
    global_state.process_id = host


if __name__ == "__main__":
    jax.distributed.initialize = detect_and_join
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
