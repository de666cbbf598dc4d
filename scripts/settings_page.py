"""Write docs/settings.md from each command's --help. Run it after changing a flag; a test fails until then."""

import os
import re
import subprocess
import sys
from pathlib import Path

from mlx_vlmtrain.__main__ import COMMANDS
from mlx_vlmtrain.models.families.registry import FAMILIES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
# Settings

`python scripts/settings_page.py` writes this page from each command's `--help`. Defaults are in brackets. With a
starting adapter, the default budgets, precision, type, rank and alpha are the adapter's own.

A command runs as `mlx-vlmtrain NAME` or `python -m mlx_vlmtrain.NAME`. The settings of `lora` are also the keys of a
[YAML file](training.md#a-yaml-file) and the fields of [`TrainConfig`](python.md), written with underscores. A flag that
takes a list adds up when it is repeated, and for any other the last value holds."""
# argparse indents a flag by two spaces. Its help follows on the same line, or further indented on the next.
ENTRY = re.compile(r"^  (-\S+(?: \S+)*)\s{2,}(.*)", re.MULTILINE)


def help_of(command: str) -> str:
    wide = os.environ | {"COLUMNS": "1000"}  # so that no text is wrapped
    return subprocess.check_output([sys.executable, "-m", "mlx_vlmtrain", command, "--help"], env=wide, text=True)


def entries(group: str) -> dict[str, str]:
    """Returns the page's line for each flag of a group, by the flag's first name."""
    lines = {}
    for usage, text in ENTRY.findall(group):
        names = [spelling.split()[0] for spelling in usage.split(", ")]
        if "--help" not in names:
            choices = re.search(r"[\w-]+(?:[|,][\w-]+)+", usage)
            first = f"{names[0]} {choices[0].replace(',', '|')}" if choices else names[0]
            spellings = ", ".join(f"`{name}`" for name in (first, *names[1:]))
            lines[names[0]] = f"- {spellings}: " + text.replace("*", r"\*")
    return lines


def aliases() -> str:
    """Returns a line for each repository that has an alias."""
    names: dict[str, list[str]] = {}
    for alias, repository in FAMILIES.aliases.items():
        names.setdefault(repository, []).append(f"`{alias}`")
    return "\n".join(f"- {', '.join(own)}: {repository}" for repository, own in names.items())


def page() -> str:
    """Returns the whole page. A flag that means the same as in an earlier command is only named."""
    blocks, owners = [INTRODUCTION], {}  # each line's owner is the first command that has it
    for command, job in COMMANDS.items():
        _, _, *groups = help_of(command).split("\n\n")  # after the usage and the description
        blocks += [f"## {command}", f"Use `{command}` to {job}."]
        shared: dict[str, list[str]] = {}
        for group in groups:
            own = []
            for name, line in entries(group).items():
                if owners.setdefault(line, command) == command:
                    own.append(line)
                else:
                    shared.setdefault(owners[line], []).append(f"`{name}`")
            if own:
                title = group.partition(":\n")[0]
                if title != "options":  # argparse's title for flags that are in no group
                    blocks.append(f"### {title[0].upper()}{title[1:]}")
                blocks.append("\n".join(own))
        for owner, names in shared.items():
            listed = "every flag" if len(names) == list(owners.values()).count(owner) else ", ".join(names)
            blocks.append(f"From [`{owner}`](#{owner}), it also takes {listed}.")
    blocks += ["## Aliases", "`--model` takes these names for repositories on the Hub.", aliases()]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
