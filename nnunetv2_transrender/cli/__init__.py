"""The `transrender` command: argument parsing and console output."""
