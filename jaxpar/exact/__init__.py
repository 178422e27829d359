"""The same bits on any number of devices.

A batch is cut into a fixed number of *lanes*, and the step is traced for one lane, as "pmap" traces it for one device.
`_stages` cuts that program wherever lanes meet, `_lanes` runs each piece on a device's lanes in turn, and `_sums` adds
the lanes up in a fixed order. `_whole` does the rest of the step. All of them rely on `_sealing`.
"""

from jaxpar.exact._placement import Exact, ExactPlacement, check_lanes
