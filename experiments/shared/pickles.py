from jaxpar.models import read_pickle  # noqa: F401
