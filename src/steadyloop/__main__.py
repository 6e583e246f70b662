"""Run the command as `python -m steadyloop`."""

from steadyloop.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
