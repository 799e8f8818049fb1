"""The release of vLLM whose interface Spanwise follows.

The distribution in `site/` states it too. That is an egg-info folder, since a wheel cannot hold a second dist-info.
"""

VERSION, VERSION_TUPLE = "0.33.0+spanwise", (0, 33, 0)
