"""Writes `docs/api/` from the docstrings, with griffe2md."""

import re
from pathlib import Path

import griffe
import griffe2md

DOCS = Path(__file__).parent
MODULES = "gpu_ewc", "gpu_ewc.torch", "gpu_ewc.transformers", "gpu_ewc.lightning", "gpu_ewc.jax"
STYLE = {
    "heading_level": 2,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_bases": False,
    "show_if_no_docstring": False,
    "inherited_members": True,
    "summary": False,
    "show_signature_annotations": True,
    "members_order": "source",
    "docstring_section_style": "list",
}


def _plain(text):
    """Without links to pages that we do not have, and with the types in the signatures alone."""
    text = re.sub(r" \(<code>.*?</code>\) –", " –", text)
    text = re.sub(r"\[([^\[\]]+)\]\(#[\w.]+\)", r"\1", text)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"</?code>", "`", text))


def pages():
    """Each page's path and text."""
    package = griffe.load("gpu_ewc", search_paths=[DOCS.parent], docstring_parser="numpy")
    for name in MODULES:
        module = package.modules_collection[name]
        parts = [f"# `{name}`", "`python docs/reference.py` writes this page from the docstrings."]
        parts += [
            griffe2md.render_object_docs(module[str(x)], STYLE).strip() for x in module.exports
        ]
        yield DOCS / "api" / f"{name}.md", _plain("\n\n".join(parts)) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
