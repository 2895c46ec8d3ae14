from openattn_plugin.cli.app import main

main()
