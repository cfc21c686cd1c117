"""`fedrt doctor`: checks a machine or a cluster by running on it."""
