"""The settings of the two benchmarks. `[methods.NAME]` applies when that method is chosen."""
