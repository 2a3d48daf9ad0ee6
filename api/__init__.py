"""The public Python functions and the command line."""
