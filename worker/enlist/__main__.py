from enlist.cli.main import main

main()
