from lightning_fleet.console.cli import main

main(prog_name="macfleet")
