"""Run cilref from a clone. Installed, the same program is `cilref`."""

from cilref.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
