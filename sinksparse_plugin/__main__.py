from sinksparse_plugin.commands.app import main

main()
