"""All that the author of a method sees. `fedrt` itself exports these names."""
