from lightning_fleet.serving.process import main

main()
