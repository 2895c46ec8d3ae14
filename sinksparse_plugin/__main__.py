from sinksparse_plugin.cli.app import main

main()
