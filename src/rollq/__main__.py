from rollq.cli.main import main

main()
