"""The same bits on any number of devices.

A batch is cut into a fixed number of *lanes*, and the step is traced for one lane, as "pmap" traces it for one device.
`_stages` cuts that program wherever lanes meet, and `_lanes` runs each piece on a device's lanes in turn and adds the
lanes up in a fixed order. `_sealing` keeps XLA from rounding by context, there and in the rest of the step.
"""

from jaxpar.exact._placement import Exact, ExactPlacement, check_lanes
