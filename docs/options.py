"""Writes options.md from the code that declares the options."""

from pathlib import Path

from fedrt.launcher.listing import TOPICS

PAGE = Path(__file__).with_suffix(".md")
TITLES = {
    "options": "Of every run",
    "methods": "Methods",
    "data": "Data",
    "models": "Models",
    "partitions": "Partitions",
    "simulation": "Simulation",
}


def render():
    parts = ["# Options\n\nEach key with its default, as `fedrt list` prints them. Generated.\n"]
    for topic, title in TITLES.items():
        parts.append("\n".join([f"## {title}\n\n```text", *TOPICS[topic](), "```\n"]))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
