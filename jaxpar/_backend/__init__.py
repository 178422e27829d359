"""All that is particular to CPUs, GPUs or TPUs. `_switch.py` has the one switch that turns the tuning off."""
