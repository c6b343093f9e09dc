import sys

from torchrl_devicefix.cli import main

sys.exit(main())
