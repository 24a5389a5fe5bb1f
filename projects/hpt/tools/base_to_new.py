"""The same as ``mmrahp-hpt base-to-new``."""

import sys

from mmrahp_hpt.cli import main

if __name__ == '__main__':
    sys.exit(main(['base-to-new', *sys.argv[1:]]))
