"""Every relative link in the manual leads somewhere, and every page can be found."""

import pytest
from manual_pages import CHECKOUT, broken_links_of

DOCS = sorted(CHECKOUT.glob("docs/*.md"))
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *DOCS]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_and_anchors_resolve(page):
    assert list(broken_links_of(page)) == []


def test_the_readme_lists_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in DOCS if f"](docs/{page.name})" not in readme] == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# `rt.Rows`, again\n## Twice\n## Twice\n```\n# code\n```\n")
    good = ["other.md", "other.md#rtrows-again", "other.md#twice-1", "#here", "https://a.invalid/b"]
    bad = ["absent.md", "other.md#twice-2", "other.md#code", "#twice"]
    links = "".join(f"[`the`\nlink]({link}) " for link in good + bad)
    (tmp_path / "page.md").write_text(f"# Here\n{links}`calls[0](in_code)`\n")
    assert list(broken_links_of(tmp_path / "page.md")) == bad
