"""Ventralis predicts what an image does to a viewer. `python cli.py --help` lists the commands."""

from ventralis.commands import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
