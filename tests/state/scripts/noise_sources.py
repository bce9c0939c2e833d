"""A module with generators that `draw_noise.py` imports on first use, so a worker does so in its first batch."""

import random

import numpy as np

import accelerate_fsdp2_ext

MODULE_GENERATOR = np.random.RandomState(0)
REGISTERED_AT_IMPORT = random.Random(0)
accelerate_fsdp2_ext.register_generator("registered at import", REGISTERED_AT_IMPORT)
