"""Only files/ touches the file system. import-linter checks the imports, and this the calls."""

import ast
from pathlib import Path

import pytest

import garage_batches

PACKAGE = Path(garage_batches.__file__).parent
OF_PATHS = """chmod exists glob hardlink_to is_dir is_file is_symlink iterdir lstat mkdir read_bytes
    read_text readlink rglob rmdir samefile stat symlink_to touch unlink write_bytes write_text"""
OF_LIBRARIES = "OSFile ParquetFile ParquetWriter fromfile memmap memory_map savez tofile"
METHODS = {*OF_PATHS.split(), *OF_LIBRARIES.split()}
NOT_ABOUT_FILES = {"environ", "getpid", "register_at_fork"}
# The command silences a closed pipe, and imports from the working folder as `python -m` does.
OF_THE_COMMAND = {"os.O_WRONLY", "os.devnull", "os.dup2", "os.open", "os.getcwd"}


def file_calls(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "os":
            if node.attr not in NOT_ABOUT_FILES:
                yield f"os.{node.attr}"
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            owner, _, method = name.rpartition(".")
            # Other objects have methods of these names, but with arguments of other kinds.
            is_plain = all(isinstance(argument, ast.Constant) for argument in node.args)
            if name in ("open", "np.load", "np.save", "h5py.File") or (
                owner not in ("", "os", "writing")
                and (method in METHODS or (method in ("open", "resolve") and is_plain))
            ):
                yield name


@pytest.mark.parametrize(
    "line", ["open(x)", "x.open('rb')", "(x / y).is_file()", "x.resolve()", "os.path.isdir(x)"]
)
def test_a_call_is_noticed(line):
    assert len(list(file_calls(line))) == 1


def test_no_module_outside_files_makes_one():
    found = [
        f"{path.relative_to(PACKAGE)}: {call}"
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "files")
        for call in file_calls(path.read_text())
        if not (path.parent.name == "cli" and call in OF_THE_COMMAND)
    ]
    assert found == []
