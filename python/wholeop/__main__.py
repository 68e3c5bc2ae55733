from wholeop.cli import main

main()
