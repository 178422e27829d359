from jaxpar.data._order import Permutation  # noqa: F401  # OLD NAME
