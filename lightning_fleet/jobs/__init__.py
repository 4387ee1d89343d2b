"""Lent machines and the jobs that run on them. Only the jobs themselves, and `pool`, import torch."""
