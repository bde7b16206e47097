"""Tables for the terminal, HTML pages, Markdown and LaTeX. Cells are escaped, so user input never becomes markup."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class TextTable:
    """A titled table whose cells are already formatted as strings."""

    title: str
    header: list[str]
    rows: list[list[str]]
    key_count: int = 1  # the leading columns that identify a row and are left-aligned; the others are numeric
    notes: Sequence[str] = ()

    @classmethod
    def from_records(cls, title: str, records: Sequence[Mapping[str, str]], key_count: int = 1) -> "TextTable":
        """Build a table from one mapping of column name to cell per row, all with the same key order."""
        return cls(title, list(records[0]), [list(record.values()) for record in records], key_count)

    def drop_key_column(self, column_name: str) -> "TextTable":
        """Return the table without the key column `column_name`, or unchanged if it has none."""
        if column_name not in self.header[: self.key_count]:
            return self
        index = self.header.index(column_name)
        header, *rows = (cells[:index] + cells[index + 1 :] for cells in (self.header, *self.rows))
        return replace(self, header=header, rows=rows, key_count=self.key_count - 1)

    def to_text(self) -> str:
        """Render the title, aligned columns and notes for a terminal. Cells such as "007" are not parsed as numbers."""
        from tabulate import tabulate

        alignments = ["left"] * self.key_count + ["right"] * (len(self.header) - self.key_count)
        # As a data row, the header gets no extra padding.
        body = tabulate([self.header, *self.rows], tablefmt="plain", colalign=alignments, disable_numparse=True)
        return "\n".join((self.title, body, *self.notes))


# An underscore within a word is not markup.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},  # a row's closing \\ would parse [ or * as an argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": "$<$",
    ">": "$>$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "−": "$-$",
    **{letter: f"$\\{unicodedata.name(letter).split()[-1].lower()}$" for letter in "αβγδεηθκμπρστφω"},
    "λ": r"$\lambda$",
    "Δ": r"$\Delta$",
}
_MINUS_SIGN = re.compile(r"(?<![^ (])-(?=\d)")


def render_markdown(title: str, tables: Iterable[TextTable], notes: Iterable[str] = ()) -> str:
    """Render a Markdown document: `title`, a section per table, and `notes` as a list."""
    blocks = [f"# {_escape_markdown(title)}", *map(_render_markdown_table, tables), _render_markdown_list(notes)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def render_latex(tables: Iterable[TextTable]) -> str:
    """Render `tables` as LaTeX floats for an input file, each scaled down to the line width if it is wider."""
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *map(_render_latex_table, tables)]) + "\n"


def _render_markdown_table(table: TextTable) -> str:
    separator = ["---" if index < table.key_count else "---:" for index in range(len(table.header))]
    lines = "\n".join(
        f"| {' | '.join(map(_escape_markdown, cells))} |" for cells in (table.header, separator, *table.rows)
    )
    return "\n\n".join(filter(None, (f"## {_escape_markdown(table.title)}", lines, _render_markdown_list(table.notes))))


def _render_markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {_escape_markdown(item)}" for item in items)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def _render_latex_table(table: TextTable) -> str:
    header, *rows = (" & ".join(map(_escape_latex, cells)) + r" \\" for cells in (table.header, *table.rows))
    columns = "l" * table.key_count + "r" * (len(table.header) - table.key_count)
    lines = (
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{_escape_latex(' '.join((f'{table.title}.', *table.notes)))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        r"\end{table*}",
    )
    return "\n".join(lines)


def _escape_latex(text: str) -> str:
    return _MINUS_SIGN.sub("−", " ".join(text.split())).translate(str.maketrans(_LATEX_ESCAPES))
