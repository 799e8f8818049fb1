"""The release of vLLM whose interface Spanwise follows. The distribution in `site/` states it too."""

VERSION, VERSION_TUPLE = "0.33.0+spanwise", (0, 33, 0)
