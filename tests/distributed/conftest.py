"""The order of the distributed tests."""


def pytest_collection_modifyitems(items):
    """Run the Ray tests last: vLLM's workers fail to start when forked from a former Ray driver."""
    items.sort(key=lambda item: "cluster" in getattr(item, "fixturenames", ()))
