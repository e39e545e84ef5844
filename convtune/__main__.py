from convtune.cli import main

main()
