"""What users run beside a training: `check`, `plan` and the commands of `python -m jaxpar`."""
