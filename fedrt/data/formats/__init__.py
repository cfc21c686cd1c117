"""One reader for each format, and the survey that picks among them."""
