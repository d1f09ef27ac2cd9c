import sys

from lightning_seeds.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
