"""What checkpoints cost a Trainer on one GPU."""

import sys

# The jobs are forked. Importing these initializes CUDA, and transformers imports them if it finds them.
sys.modules.update(bitsandbytes=None, torchao=None)
