import sys

from mmrahp.cli import main

sys.exit(main())
