"""Entry point of `python -m yolonsa`."""

from yolonsa.cli import main

raise SystemExit(main())
