"""`accelerate launch --config fleet.yaml`. `registration` loads these modules; users import none."""
