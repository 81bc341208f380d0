"""What the random tests of dense and sparse attention draw alike."""

import hypothesis
import numpy as np
from hypothesis import strategies as st
from memory import FP32

CALLS = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["packed", "fused", "padded", "transposed"]),
        "separate_rope": st.booleans(),
        "index_dtype": st.sampled_from([np.int32, np.int64]),
        "out_dtype": st.sampled_from([None, FP32]),
        "splits": st.none() | st.integers(1, 9),
        "batch_invariant": st.booleans(),
    }
)

# The examples of one seed fit the cache of `random_case`. They are small, and shrinking would hold a GPU for minutes.
SETTINGS = hypothesis.settings(
    max_examples=20,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
