"""A local Ray cluster for the pipeline tests."""

import pytest


@pytest.fixture(scope="session")
def _cluster(tmp_path_factory):
    """A real Ray cluster of two workers, which talks to nothing but loopback."""
    home = tmp_path_factory.mktemp("ray-home")
    # Without this file Ray asks the clouds' metadata services where it runs, even with its usage reports off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # or it finds its address by a route to 8.8.8.8
        ray = pytest.importorskip("ray")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # if it was imported before
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # or it may ask a metadata service for their type
            object_store_memory=200 << 20,
            include_dashboard=False,
            log_to_driver=False,
        )
    import ray.data

    ray.data.DataContext.get_current().enable_progress_bars = False
    yield ray
    ray.shutdown()


@pytest.fixture
def ray(_cluster):
    return _cluster
