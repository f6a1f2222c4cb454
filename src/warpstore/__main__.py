from warpstore.cli import main

main()
