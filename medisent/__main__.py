"""`python -m medisent` is the `medisent` command."""

from medisent.cli.main import main

if __name__ == "__main__":
    main()
