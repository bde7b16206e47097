import shutil
import subprocess

import pytest

from nnunetv2_transrender.reports.text_tables import TextTable, render_latex, render_markdown


def test_terminal_table_is_aligned_and_does_not_parse_numbers():
    table = TextTable("Title", ["Site", "Dice"], [["007", "0.500"], ["1e3", "+10.0"]], notes=["Note"])
    assert table.to_text().splitlines() == ["Title", "Site   Dice", "007   0.500", "1e3   +10.0", "Note"]


def test_markdown_escapes_special_characters():
    text = render_markdown("Dataset001_A", [TextTable("T", ["Model"], [["a|b\n<img> _c_"]])], ["![x](y)"])
    assert text.splitlines()[0] == "# Dataset001_A"
    assert r"| a\|b \<img\> \_c\_ |" in text
    assert r"- !\[x\](y)" in text


SPECIAL_CHARACTERS = r"[1] \input{x} 5% a_b & #$^~ β=0.7 Müller"
TABLE = TextTable(
    SPECIAL_CHARACTERS,
    ["Model", "Δ Dice"],
    [["U-Net", "-0.1 (-0.2 to +0.1)"], [SPECIAL_CHARACTERS, "<0.001"]],
    notes=["1 ± 2"],
)


def test_latex_escapes_special_characters_and_typesets_minus_signs():
    text = render_latex([TABLE])
    assert r"U-Net & $-$0.1 ($-$0.2 to +0.1) \\" in text
    assert r"{[}1{]} \textbackslash{}input\{x\} 5\% a\_b \& \#\$" in text


@pytest.mark.slow
def test_latex_compiles(tmp_path):
    pdflatex = shutil.which("pdflatex") or pytest.skip("pdflatex is not on PATH")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{render_latex([TABLE])}\\end{{document}}", "utf-8")
    result = subprocess.run([pdflatex, "-halt-on-error", "paper.tex"], cwd=tmp_path, input=b"", capture_output=True)
    assert result.returncode == 0, result.stdout
