"""`tierce.Context`: the calls on any array. Nothing here imports PyTorch or NumPy."""
