"""vLLM's older spelling of `spanwise serve`."""

import sys

from spanwise.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
