"""Lists what can be measured: each script here that can be run, with the first line of its docstring."""

import ast
from pathlib import Path

FOLDER = Path(__file__).parent


def scripts() -> dict[str, str]:
    """By the name that `python -m` takes. They are read rather than imported, which would take seconds."""
    found = {}
    for path in [*FOLDER.glob("[!_]*.py"), *FOLDER.glob("*/[!_]*.py"), *FOLDER.glob("*/__main__.py")]:
        source = path.read_text()
        if 'if __name__ == "__main__"' in source and "argparse" in source:
            name = ".".join(path.relative_to(FOLDER).with_suffix("").parts).removesuffix(".__main__")
            found[f"benchmarks.{name}"] = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
    return dict(sorted(found.items()))


def main() -> None:
    print("Run one as `python -m NAME`; each takes --help. benchmarks.figures runs all that the docs quote.\n")
    for name, summary in scripts().items():
        print(f"{name}\n    {summary}")


if __name__ == "__main__":
    main()
