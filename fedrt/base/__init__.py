"""Errors, options, references to users' code and random streams: what every layer needs."""
