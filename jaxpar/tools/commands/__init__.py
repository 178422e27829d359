"""The commands of `python -m jaxpar`. Each module has a `main(arguments)`, and is imported only when it is run."""
