"""What an abstract trace of a user's function shows. Nothing here compiles or runs anything."""
