"""What the experiments have in common. Importing this package imports no JAX, so that --help stays quick."""
