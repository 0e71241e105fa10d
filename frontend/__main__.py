from frontend.cli.commands import main

main()
