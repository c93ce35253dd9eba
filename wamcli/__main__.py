"""The entry point of `python -m wamcli`, through which torchrun starts `wam train`."""

from wamcli.cli.app import main

if __name__ == "__main__":
    main()
