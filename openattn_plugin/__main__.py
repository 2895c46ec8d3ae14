from openattn_plugin.commands.app import main

main()
