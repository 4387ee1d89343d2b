"""Training on a fleet, in terms of arrays. A framework supplies a Replica and nothing else."""
