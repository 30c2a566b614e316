import tempfile
from contextlib import suppress
from importlib.util import find_spec

import psutil
import pytest
from compatibility.released import Workspace

# Without ROS the file cannot even be imported.
collect_ignore = [] if find_spec("rclpy") else ["test_nodes.py"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The commands of one test file share a worker, which is ended afterwards."""
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="jsk_dl_test", ignore_cleanup_errors=True) as runtime:
        yield Workspace(tmp_path_factory.mktemp("compatibility").resolve(), runtime)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.pid != psutil.Process().pid and process.environ().get("JSK_DL_RUNTIME_DIR") == runtime:
                    process.kill()
