"""The commands in docs/recipes.md."""

from pathlib import Path


def recipe(title):
    page = (Path(__file__).parent.parent / "docs/recipes.md").read_text()
    return page.split(f"\n## {title}\n")[1].split("```sh\n")[1].split("```")[0]
