from turnchain.cli import main

main()
