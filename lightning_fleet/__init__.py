"""Train one model on the Macs and laptops in a room."""
