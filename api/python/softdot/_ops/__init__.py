"""The operations, one to a file: the function that users call, its records, and their rules."""
