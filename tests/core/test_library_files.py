import numpy as np

from precadvisor.core.library_files import is_library_file


def test_a_package_beside_pips_metadata_is_a_library_wherever_it_lies(tmp_path):
    files = ["target/lib/inner/__init__.py", "target/spaced/inner/__init__.py", "app/own/__init__.py"]
    for name in (*files, "target/lib/__init__.py", "target/lib-1.0.dist-info/RECORD", "target/script.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = [is_library_file(str(tmp_path / name)) for name in (*files, "target/script.py")]
    assert found == [True, True, False, False]
    assert is_library_file(np.__file__)


def test_a_single_module_is_a_library_only_if_pip_put_it_there(tmp_path):
    (tmp_path / "six-1.0.dist-info").mkdir()
    (tmp_path / "six-1.0.dist-info/RECORD").write_text("six.py,sha256=abc,12\nsix-1.0.dist-info/RECORD,,\n")
    assert [is_library_file(str(tmp_path / name)) for name in ("six.py", "own.py")] == [True, False]
