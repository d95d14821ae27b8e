from hetero_mmoe.text_tables import Markdown, Marked, TextTable, print_table, to_html, to_latex, to_markdown

TABLE = TextTable(["name", "AUC"], [["a|b\n<i>_c_ [red]", Marked("0.75")], ["50% & $1", "0.5"]], labels=1)


def test_markdown_escapes_all_but_the_programs_own_markup():
    assert to_markdown(TABLE).splitlines() == [
        "| name | AUC |",
        "| --- | --: |",
        r"| a\|b \<i\>\_c\_ [red] | **0.75** |",
        r"| 50% \& \$1 | 0.5 |",
    ]
    assert to_markdown(TextTable(["`a`", Markdown("`b`")], [])) == "| \\`a\\` | `b` |\n| --- | --- |\n"


def test_html_escapes_cells_and_titles():
    table = TextTable(["<", '"x"'], [["<i>", Marked("&")]], labels=1)
    row = '<tr><td class="label">&lt;i&gt;</td><td title="&quot;x&quot;"><strong>&amp;</strong></td></tr>'
    assert to_html(table, titles=True).splitlines()[2] == row


def test_latex_escapes_cells_and_rules_off_sections():
    assert to_latex(TABLE, rules_above=[1]).splitlines() == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"name & AUC \\",
        r"\midrule",
        r"a\textbar{}b \textless{}i\textgreater{}\_c\_ {[}red{]} & \textbf{0.75} \\",
        r"\midrule",
        r"50\% \& \$1 & 0.5 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_the_terminal_takes_no_name_for_markup(capsys):
    print_table(TABLE)
    printed = capsys.readouterr().out
    assert "<i>_c_ [red]" in printed
    assert "* 0.75" in printed
