"""The examples in the docs, for the tests that run them."""

import re

from tests.project import REPOSITORY


def blocks(page, language=r"\w+"):
    """A page's fenced blocks, in order, each as its language and its text."""
    text = (REPOSITORY / "docs" / page).read_text()
    return re.findall(rf"^```({language})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
