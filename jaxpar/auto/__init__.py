"""`strategy="auto"`: the cheapest way to run a step in the memory of a device, and what to say if there is none.

`_estimate` gives the cost and the memory of each `Choice` without compiling. `_search` compiles the few that are worth
it, and `_advice` explains a step that doesn't fit.
"""

from jaxpar.auto._advice import explaining, shortage
from jaxpar.auto._estimate import Choice, Estimate, bytes_on_a_device
from jaxpar.auto._search import MARGIN, Search, Trial, first_choice, steps_for
