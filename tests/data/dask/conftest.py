import pytest


@pytest.fixture(scope="module", autouse=True)
def _limit_sample_sizes():
    """Make every internal sample smaller than a test's dataset, as it is for large data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mdnreg._mdn.defaults.MAX_DESCRIPTION_ROWS", 2000)
        patch.setattr("mdnreg._mdn.adaptive.defaults.MAX_SAMPLED_VALUES", 0)
        patch.setattr("mdnreg._gmcm.defaults.MAX_IN_MEMORY_VALUES", 0)
        patch.setattr("mdnreg._gmcm.defaults.MAX_SAMPLE_ROWS", 4000)
        patch.setattr("mdnreg._gmcm.defaults.MAX_DOMAIN_ROWS", 4000)
        patch.setattr("mdnreg._gmcm.defaults.MAX_CENTRE_ROWS", 4000)
        patch.setattr("mdnreg._data.joint_dependence.MAX_CORRELATION_ROWS", 4000)
        patch.setattr("mdnreg._data.weighting.MAX_TESTED_ROWS", 4000)
        patch.setattr("mdnreg._data.weighting.SAMPLE_VALUES", 0)
        patch.setattr("mdnreg._data.dask.chunking.MAX_SHORT_CHUNK_FRACTION", 0)
        patch.setattr("mdnreg._data.dask.dataset.MAX_PERSISTED_BYTES", 0)
        yield
