"""All that is particular to CPUs, GPUs or TPUs. JAXPAR_TUNING=off turns off whatever is there only for speed."""

from jaxpar._jaxpr import flops_of
from jaxpar.backend._compiled import Collective, collectives_in, cycles_in, is_out_of_memory, memory_of
from jaxpar.backend._convolution import CHANNELS_LAST
from jaxpar.backend._hardware import (
    CHIPS,
    FlopMeter,
    Hardware,
    absent_devices,
    capacity_of,
    chip_of,
    compiled_from,
    float32_products,
    memory_stat,
    planned_for,
)
from jaxpar.backend._repeatable import repeatable_form, repeatable_options, source_of_bits
from jaxpar.backend._tuning import O1, Tuning, drawn_once, tuning_for
from jaxpar.backend._unmapped import unless_mapped
