from fedrt.launcher.cli import main

main()
