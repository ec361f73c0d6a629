import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("lerobot") else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """`datasets` copies whatever it loads into a cache, by default in the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        patch.setenv("SVT_LOG", "1")
        yield
