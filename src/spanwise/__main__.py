"""`python -m spanwise`."""

from spanwise.cli.main import main

raise SystemExit(main())
