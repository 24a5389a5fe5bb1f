"""The same as ``mmrahp-hpt attention``."""

import sys

from mmrahp_hpt.cli import main

if __name__ == '__main__':
    sys.exit(main(['attention', *sys.argv[1:]]))
