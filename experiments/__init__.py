"""Complete training systems built on jaxpar, one package each. Run them with `python -m experiments NAME`."""
