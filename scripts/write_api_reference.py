"""Write docs/api.md from the signatures and docstrings of the public API."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "api.md"
# The public names of each module.
PUBLIC_API = {
    "captioner": ["train", "evaluate", "Captioner", "UserError"],
    "captioner.metrics.scorer": ["CaptionScorer"],
    "captioner.text.tokenizer": ["tokenize", "detokenize"],
    "captioner.grounding.picture": ["draw"],
    "captioner.data.corpus": ["Example", "Corpus"],
    "captioner.data.reading": ["read_corpus"],
    "captioner.generators.base": ["Generator", "State", "previous_tokens"],
    "captioner.training.objectives": ["Objective", "Step"],
}
INTRODUCTION = """# API reference

`scripts/write_api_reference.py` generates this page from the docstrings. [Architecture](architecture.md#shapes) has the
legend of the shapes, and [extending](extending.md) has examples of subclasses.
"""


def format_entry(name: str, value: Any, level: int) -> str:
    """Return the heading, the parameters or fields, and the docstring of a function or a class."""
    node = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(node, ast.FunctionDef):
        signature = re.sub(r"\((self|cls)(, )?", "(", f"{name}({ast.unparse(node.args)})")
        declarations = [f"{signature} -> {ast.unparse(node.returns)}"]
    else:
        declarations = [ast.unparse(field) for field in node.body if isinstance(field, ast.AnnAssign)]
    code = "\n".join(textwrap.fill(line, 116, initial_indent="  ", subsequent_indent="      ") for line in declarations)
    parts = [f"{'#' * level} `{name}`", code and f"```\n{textwrap.dedent(code)}\n```", ast.get_docstring(node)]
    return "\n\n".join(filter(None, parts)) + "\n"


def build_reference() -> str:
    sections = [INTRODUCTION]
    for module_name, names in PUBLIC_API.items():
        sections.append(f"## `{module_name}`\n")
        for name in names:
            value = getattr(importlib.import_module(module_name), name)
            sections.append(format_entry(name, value, 3))
            for member_name, member in vars(value).items() if inspect.isclass(value) else ():
                if inspect.isfunction(function := getattr(member, "__func__", member)) and member_name[0] != "_":
                    sections.append(format_entry(f"{name}.{member_name}", function, 4))
    return "\n".join(sections)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), "utf-8")
