from tensorquay.cli import main

main()
