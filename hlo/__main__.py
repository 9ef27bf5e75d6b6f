"""`python -m hlo script.py`."""

import sys

from hlo.frontends.jax.command import main

if __name__ == "__main__":
    main(sys.argv[1:])
