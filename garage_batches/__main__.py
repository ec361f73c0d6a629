"""`python -m garage_batches`."""

from garage_batches.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
