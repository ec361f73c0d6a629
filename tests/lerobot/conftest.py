import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("lerobot") else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def offline_with_private_caches(tmp_path_factory):
    """`datasets` copies whatever it loads into a cache, by default in the home folder.

    The libraries read these when they are imported, so the tests import lerobot late.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("SVT_LOG", "1")
        yield
