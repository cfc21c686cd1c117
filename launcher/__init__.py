"""From a command line or a Python call to running ranks."""
