"""The same as ``mmrahp-hpt cross-dataset``."""

import sys

from mmrahp_hpt.cli import main

if __name__ == '__main__':
    sys.exit(main(['cross-dataset', *sys.argv[1:]]))
