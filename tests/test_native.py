import shutil
import subprocess
import sys
from pathlib import Path

import warpstore as ws


def test_cached_native_code_follows_an_edit_to_what_it_imports(tmp_path):
    package = tmp_path / "warpstore"
    (package / "native").mkdir(parents=True)
    shutil.copy(Path(ws.__file__).parent / "native/decorators.py", package / "native")
    (package / "__init__.py").touch()
    (package / "loop.py").write_text(
        "from warpstore.layout import SIZE\nfrom warpstore.native.decorators import jit\n"
        "@jit\ndef size(): return SIZE\nprint(size())"
    )
    for size in (1, 22):
        (package / "layout.py").write_text(f"SIZE = {size}")
        command = [sys.executable, "-m", "warpstore.loop"]
        assert int(subprocess.check_output(command, cwd=tmp_path)) == size
