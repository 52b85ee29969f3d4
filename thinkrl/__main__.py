"""`python -m thinkrl`, the same as the `thinkrl` command."""

from thinkrl.scripts.cli import main

if __name__ == "__main__":
    main()
