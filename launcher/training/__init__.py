"""The training core. Only this package imports torch, and a command line is the only way in."""
