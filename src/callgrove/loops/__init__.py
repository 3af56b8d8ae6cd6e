"""Training loops, written with the public calls of `Run` alone."""
