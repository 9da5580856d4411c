"""Averages an array over the ranks: tierce run --layout 2,2 -- python examples/average.py"""

import numpy as np
import tierce

ctx = tierce.Context.from_env()
gradients = np.full(1_000_000, ctx.rank, dtype=np.float32)
ctx.all_reduce(gradients, op="avg")
print(f"the mean over {ctx.world_size} ranks is {gradients[0]}")
