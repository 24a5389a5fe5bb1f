"""The same as ``mmrahp-hpt domain-generalization``."""

import sys

from mmrahp_hpt.cli import main

if __name__ == '__main__':
    sys.exit(main(['domain-generalization', *sys.argv[1:]]))
