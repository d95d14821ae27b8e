"""`python run.py COMMAND` is the same as the installed `hetero-mmoe COMMAND`."""

from hetero_mmoe.cli.main import main

if __name__ == "__main__":
    main()
