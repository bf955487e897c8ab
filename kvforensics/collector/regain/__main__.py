"""The subprocess of `replay.Replay`. Its arguments are the paths of segments."""

import sys
from pathlib import Path

from kvforensics.collector.regain.replay import write_pickles

if __name__ == "__main__":
    write_pickles([Path(path) for path in sys.argv[1:]], sys.stdout.buffer)
