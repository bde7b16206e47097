"""Runs the commands that a page of the manual shows, so that the page stays consistent with the product.

    guide = Guide("labelling.md", tmp_path, create_nnunet_variables(tmp_path), {"starter.zip": model})
    output = guide.run_next()  # the first ```bash block
    ...                         # the reader's manual steps
    guide.run_rest()

Each line is one command. Ours and nnU-Net's start from a process that has imported torch already, which saves seconds
on each. Bash runs all others, and any line with a pattern, a pipe or a loop; `cd` and `export` persist.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

from tests.support.commands import SCRIPTS, get_clean_environment, run

DOCS = Path(__file__).parents[2] / "docs"
_SHELL_SYNTAX = re.compile(r"[$|&;<>*?~`(]")
_SAVE_STATE = "import json, os, sys; json.dump([os.getcwd(), dict(os.environ)], open(sys.argv[1], 'w'))"


def read_fenced_blocks(page, language="bash"):
    """Return the text of each fenced block of `language` in `page`, a path relative to docs/."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


class Guide:
    """The bash blocks of a page. `substitutions` replace text in order, and each must match."""

    def __init__(self, page, directory, variables, substitutions=None):
        self.page, self.blocks, self.directory, self.printed = page, read_fenced_blocks(page), directory, ""
        assert self.blocks, f"{page} has no bash block"
        for old, new in (substitutions or {}).items():
            assert any(old in block for block in self.blocks), f"{page} no longer has {old!r}"
            self.blocks = [block.replace(old, str(new)) for block in self.blocks]
        self.environment = get_clean_environment() | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"} | variables

    def run_next(self):
        """Run the next block, every command of which must succeed, and return all that it printed."""
        lines = self.blocks.pop(0).replace("\\\n", " ").splitlines()
        output = "".join(self._run_line(line) for line in lines if shlex.split(line, comments=True))
        self.printed += output
        return output

    def run_rest(self):
        """Run the remaining blocks, and return their output."""
        return "".join([self.run_next() for _ in range(len(self.blocks))])

    def check_output(self):
        """Assert that each line of the page's ```text blocks has been printed, ignoring the values of numbers."""
        for line in "".join(read_fenced_blocks(self.page, "text")).splitlines():
            pattern = re.sub(r"\d+", r"\\d+", re.escape(line.removesuffix(", ...")))
            assert re.search(pattern, self.printed), f"{line!r} is not in:\n{self.printed}"

    def _run_line(self, line):
        """Run one command line, keep its working directory and environment, and return its output."""
        expanded = Template(line).safe_substitute(self.environment)
        argv = shlex.split(expanded, comments=True)
        is_direct_command = argv[0].startswith(("transrender", "nnUNetv2_")) and not _SHELL_SYNTAX.search(expanded)
        if is_direct_command:
            return run(*argv, env=self.environment, cwd=self.directory)
        with tempfile.NamedTemporaryFile("r") as state:
            script = f"set -eo pipefail\n{line}\n{shlex.join([sys.executable, '-S', '-c', _SAVE_STATE, state.name])}"
            options = {"cwd": self.directory, "env": self.environment, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.run(["bash", "-c", script], stderr=subprocess.STDOUT, **options)
            assert process.returncode == 0, f"$ {line}\n{process.stdout}"
            self.directory, self.environment = json.load(state)
        return process.stdout
