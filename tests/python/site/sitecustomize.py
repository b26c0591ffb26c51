"""For each Python that a test starts: frequent collections slow `import torch` by a fifth."""

import gc

gc.set_threshold(100_000)
