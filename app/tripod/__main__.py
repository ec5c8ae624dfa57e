from tripod.cli import main

main()
