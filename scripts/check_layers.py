"""Checks that the library's folders depend one way, and that no two of its files import each other.

It reads the `use` declarations outside tests, and follows each name to the file that defines it.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "src"
# Each may use only those before it. `docs/architecture.md` has their jobs.
LAYERS = [
    *("sync", "error", "limits", "element", "observe", "files", "topology", "cuda", "op"),
    *("algorithms", "net", "transport", "bootstrap", "control", "engine", "api", "train"),
    *("checkpoint", "fuzz"),
]
USE = re.compile(r"^\s*(?:pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
Module = tuple[str, ...]


def paths(tree: str) -> Iterator[list[str]]:
    """Turns `a::{b, c::{d}}` into `a::b` and `a::c::d`."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+(?: as \w+)?|[{},]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in "},":
            path.append(token)
            continue
        elif path:
            yield prefixes[-1] + path
        path = []
        if token == "}":
            prefixes.pop()


def imports(module: Module, files: dict[Module, Path]) -> dict[str, Module]:
    """For each name that a module imports from the library, its path from the root."""
    text = files[module].read_text().split("#[cfg(test)]\nmod tests {")[0]
    found = {}
    for path in (path for tree in USE.findall(text) for path in paths(tree)):
        name, _, alias = path[-1].partition(" as ")
        full = list(module)
        for part in [*path[:-1], name]:
            full = [] if part == "crate" else full[:-1] if part == "super" else [*full, part]
        if path[0] in ("crate", "super") or (*module, path[0]) in files:
            found[alias or name] = tuple(full)
    return found


def definer(path: Module, files: dict[Module, Path]) -> Module:
    module = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in files)
    further = imports(module, files).get(path[len(module)]) if path != module else None
    return definer(further, files) if further else module


def problems() -> Iterator[str]:
    files: dict[Module, Path] = {}
    for file in SOURCE.rglob("*.rs"):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        files[parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts] = file
    # The command compiles these files of the library's as modules of its own.
    files["bin", "tierce", "launch", "hostlist"] = files["topology", "hostlist"]
    files["bin", "tierce", "launch", "notes"] = files["bootstrap", "notes"]
    uses = {
        module: {definer(path, files) for path in imports(module, files).values()} - {module}
        for module in files
    }
    for module, used in sorted(uses.items()):
        for other in sorted(used):
            names = f"{files[module].relative_to(SOURCE)} and {files[other].relative_to(SOURCE)}"
            if module < other and module in uses[other]:
                yield f"{names} import each other"
            layers = [LAYERS.index(m[0]) for m in (module, other) if m and m[0] in LAYERS]
            if len(layers) == 2 and layers[0] < layers[1]:
                yield f"{names}: the first uses a later folder"


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or None)
