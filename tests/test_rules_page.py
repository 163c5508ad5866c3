from pathlib import Path

import shapeopt


def test_the_rules_page_is_current():
    """`python docs/make_rules.py` writes it anew."""
    page = (Path(__file__).parent.parent / "docs" / "rules.md").read_text(encoding="utf-8")
    entries = [f"### `{r.name}`{'' if r.exact else ' (inexact)'}\n\n{r.doc}\n" for r in shapeopt.rules()]
    assert [entry for entry in entries if entry not in page] == []
    assert page.count("\n### ") == len(entries)
