"""The coordinator, its workers, and what passes between them."""
