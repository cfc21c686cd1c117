"""Many runs at once: sweeps make them, reports compare them, and advice says which to try."""
