"""Claims a folder for a job of several hosts."""

from jaxpar.cluster import claimed_by_all as claimed_by_all
