from dsbatch.cli import main

main()
