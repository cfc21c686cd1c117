"""The built-in methods. A file is named as `algorithm=` names it, and its class likewise."""
