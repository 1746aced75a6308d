from normtools_cli.main import main

main()
