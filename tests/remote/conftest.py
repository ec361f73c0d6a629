from tests.remote.isolation import is_isolated

collect_ignore = ["test_inside.py"] if is_isolated() else ["inside"]
